"""Large growth of the context is named: the kernel or module, the line and the cause."""

import json
import sys

import pytest

from support import EBBTIDE, MIB
from support.nvml import nvml

START = """\
import ctypes, os, sys
driver, (context, module, kernel) = ctypes.CDLL("libcuda.so.1"), [ctypes.c_void_p() for _ in "123"]
def call(name, *arguments): assert getattr(driver, name)(*arguments) == 0, name
def takes(name, mib):
    global action
    action = ctypes.CFUNCTYPE(None)(lambda: driver.ebbtide_sim_take_unseen(0, mib << 20))
    driver.ebbtide_sim_before(name, action)
out, index = ctypes.byref, ctypes.c_uint64(1)
launch = [1, 1, 1, 1, 1, 1, 0, None, out(ctypes.pointer(index)), None]
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", out(context), 0); call("cuCtxSetCurrent", context)
"""
END = """
# A second question would mean that the first was refused, which compute-sanitizer reports.
assert sum(map(driver.ebbtide_sim_calls, [b"cuFuncGetAttribute", b"cuKernelGetAttribute"])) <= 1
os.system(f"{sys.argv[1]} why {os.getpid()} --json; {sys.argv[1]} why {os.getpid()} >&2")
"""
FIRST_LINE = START.count("\n") + 1
FUNCTION = "call('cuModuleLoadData', out(module), b''); call('cuModuleGetFunction', {})"
KERNEL = "call('cuLibraryLoadData', out(module), b'', *[None] * 6); call('cuLibraryGetKernel', {})"
CONVERTED = KERNEL + "; call('cuKernelGetFunction', out(kernel), kernel)"


@pytest.fixture
def sources(simulated):
    """The context's large parts after these lines, and the text of `why`."""

    def after(*lines):
        program = START + "\n".join(lines) + END
        env = nvml(simulated.programs, "process")
        outcome = simulated.run(sys.executable, "-S", "-c", program, EBBTIDE, env=env)
        assert outcome.status == 0, outcome.stderr
        (card,) = json.loads(outcome.stdout)["cards"]
        found = [
            (it["what"], it["name"], it["place"]["line"] - FIRST_LINE, it["context_bytes"] // MIB)
            for cause in card["context"]
            for it in cause["sources"]
        ]
        return found, outcome.stderr

    return after


@pytest.mark.parametrize("load", [FUNCTION, KERNEL, CONVERTED], ids=["module", "library", "both"])
def test_local_memory_has_its_kernel_and_the_line_of_its_first_launch(sources, load):
    launch = "assert driver.cuLaunchKernel(kernel, *launch) == 0"
    found, text = sources(load.format("out(kernel), module, b'local_array'"), launch, launch)
    assert found == [("local memory", "local_array", 1, 64)]
    assert "64.0 MiB of it is local memory for `local_array`, from program at <string>:" in text
    assert "the kernel's 16.0 KiB for every thread" in text


def test_constants_have_their_module_or_the_kernel_that_loaded_them(sources):
    found, _ = sources(
        "takes(b'cuModuleLoad', 90); driver.cuModuleLoad(out(module), b'tables.cubin')",
        "call('cuModuleGetFunction', out(kernel), module, b'nothing')",
        "takes(b'cuLaunchKernel', 40); driver.cuLaunchKernel(kernel, *launch)",
    )
    what = "compiled code and constants"
    assert found == [(what, "tables.cubin", 0, 90), (what, "nothing", 2, 40)]


def test_small_loads_are_named_only_where_one_line_has_many(sources):
    load = "takes(b'cuModuleLoadData', 2); driver.cuModuleLoadData(out(module), b'')"
    found, _ = sources(load, f"for _ in range(10): {load}")
    assert found == [("compiled code and constants", None, 1, 20)]


def test_the_names_end_with_their_context(sources):
    found, _ = sources(
        FUNCTION.format("out(kernel), module, b'local_array'"),
        "call('cuLaunchKernel', kernel, *launch); call('cuDevicePrimaryCtxReset_v2', 0)",
        "call('cuDevicePrimaryCtxRetain', out(context), 0)",
    )
    assert found == []
