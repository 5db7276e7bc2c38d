"""The Python line of a block is the one that the interpreter itself gives.

Each CPython is laid out differently, so the oldest and the newest whose frames are read are tried
too. EBBTIDE_TEST_PYTHONS names more of them, as PATH would.
"""

import collections
import json
import os
import sys

import pytest

from support import EBBTIDE, conda
from support.processes import run
from support.programs import SOURCES
from support.sites import Recorded, live_bytes

PYTHONS = [sys.executable, *filter(None, os.environ.get("EBBTIDE_TEST_PYTHONS", "").split(":"))]
OLDEST_AND_NEWEST = ["3.10", "3.14"]
IS_READ = """
import sys, sysconfig
special = any(map(sysconfig.get_config_var, ["Py_GIL_DISABLED", "Py_DEBUG"]))
sys.exit(special or sys.version_info >= (3, 15) or sys.version_info.releaselevel != "final")
"""
PACKAGES = {
    "binding.py": """
from ctypes import CDLL, byref, c_size_t, c_void_p
driver, pointer = CDLL("libcuda.so.1"), byref(c_void_p())
driver.cuMemAlloc_v2.argtypes = c_void_p, c_size_t
def enter():
    context = c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
""",
    "cuda/core.py": """
from binding import driver, pointer
def allocate(size): assert driver.cuMemAlloc_v2(pointer, size) == 0
""",
    "numba/__init__.py": "",
    "numba/cuda.py": """
import cuda.core
def device_array(size): cuda.core.allocate(size)
class DeviceNDArray:
    def __init__(self, size): cuda.core.allocate(size)
""",
    "trainer.py": """
import cuda.core
def allocate(size): cuda.core.allocate(size)
def descend(depth, *call): return descend(depth - 1, *call) if depth else call[0](call[1])
""",
    "torch/__init__.py": """
from ctypes import CDLL
native = CDLL(__path__[0] + "/libtorch_cuda.so")
empty, matmul = native.empty, native.matmul
from . import autograd
""",
    "torch/autograd.py": """
from . import native
def _make_grads(size): native.empty(size)
def backward(size, gradient=False):
    if not gradient: _make_grads(size := size // 2)
    native.run_backward(size)
""",
}


@pytest.fixture(scope="module")
def env(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines") / "site-packages"
    for name, source in PACKAGES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    (folder / "cuda/__init__.py").touch()
    library = programs.build("sites/torch", "-shared", "-fPIC", name="libtorch_cuda.so")
    (folder / "torch" / library.name).symlink_to(library)
    return {"PYTHONPATH": folder, "PYTHONUTF8": 1}


@pytest.fixture(scope="module", params=PYTHONS + OLDEST_AND_NEWEST)
def python(request):
    if request.param in PYTHONS:
        return request.param
    found = conda.environment(f"python={request.param}") / "bin/python"
    assert run([found, "-c", IS_READ]).status == 0, "with this build the tests would be skipped"
    return found


@pytest.fixture(params=["always_on", "recorded"])
def play(request, simulated, env, python, tmp_path):
    """Checks a scenario's live sites against what it has printed, and gives them."""

    def play(scenario):
        # -S keeps out the real packages, and the adapters, which these stand-ins cannot serve.
        command = [python, "-S", SOURCES / "sites/lines.py", scenario]
        if request.param == "recorded":
            recorded = Recorded(simulated, tmp_path, *command, env=env)
            outcome = recorded.outcome
        else:
            outcome = simulated.run(*command, EBBTIDE, env=env)
        assert outcome.status == 0, outcome.stderr
        printed, account = outcome.stdout.split("\n", 1)
        sites = (json.loads(account)["cards"][0] if account else recorded.card["end"])["sites"]

        if run([python, "-c", IS_READ]).status != 0:
            assert {place for _, place in live_bytes(sites)} == {None}
            pytest.skip("its frames are not read, and no line was guessed")
        expected = collections.Counter()
        for library, place, size_bytes in json.loads(printed):
            expected[library, place] += size_bytes
        assert live_bytes(sites) == expected
        return sites

    return play


@pytest.mark.parametrize("scenario", ["shapes", "cells", "detours"])
def test_lines(play, scenario):
    play(scenario)


def test_what_pytorch_takes_past_its_allocator_is_no_part_of_its_cache(simulated, env, tmp_path):
    names = "libc10_cuda.so", "libtorch_other.so"
    libraries = [simulated.programs.torch_allocator(name) for name in names]
    program = """
import binding, ctypes, sys
binding.enter()
cache, other = map(ctypes.CDLL, sys.argv[1:])
cache.segment.restype = ctypes.c_void_p
cache.block(ctypes.c_void_p(cache.segment(20 << 20)), 4 << 20)
other.segment(8 << 20)
"""
    command = [sys.executable, "-S", "-c", program, *libraries]
    sites = Recorded(simulated, tmp_path, *command, env=env).card["end"]["sites"]
    found = [(site["library"], site["live_bytes"] >> 20) for site in sites]
    assert found == [("PyTorch", 8), ("PyTorch", 4)]


def test_pytorchs_own_threads_and_its_work_spaces(play):
    sites = play("backward")
    purposes = {site["live_bytes"]: site["purpose"] for site in sites if site["purpose"]}
    assert purposes == {32 << 20: "cuBLAS work space"}


def test_what_goes_with_the_context_as_python_ends_has_survived(simulated, env, python, tmp_path):
    program = """
import binding
class Context:
    def __del__(self, release=binding.driver.cuDevicePrimaryCtxRelease_v2): print(release(0))
binding.enter()
context = Context()
binding.driver.cuMemAlloc_v2(binding.pointer, 2 << 20)
"""
    if run([python, "-c", IS_READ]).status != 0:
        pytest.skip("its state is not read")
    recorded = Recorded(simulated, tmp_path, python, "-S", "-c", program, env=env)
    assert recorded.outcome.stdout == "0\n", recorded.outcome
    assert recorded.survivors == {("program", "<string>:7"): 2 << 20}
