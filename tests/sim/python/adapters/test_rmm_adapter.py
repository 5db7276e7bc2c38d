"""Real RMM shares the pool, and keeps a resource that the user has chosen."""

import bisect
import importlib.metadata
import json
import platform
import re
import textwrap

import pytest

from support.needs import lacks_a_tool
from support.processes import output_of

PRELUDE = """
import accounts, ebbtide
from real_rmm import rmm

def pooled_mib(card=0):
    stats = ebbtide.stats(card)
    return (stats.live_bytes - stats.forwarded_bytes) // MIB
"""


def entry_points(library):
    """Those of a stripped CUDA runtime that are called. Each soon gives its name to profilers."""
    code, data = output_of(["objdump", "-d", "--no-show-raw-insn", library]), library.read_bytes()
    starts = sorted({int(each, 16) for each in re.findall(r"\tcall +([0-9a-f]+) ", code)})
    names = {}
    for place, operand in re.findall(r"^ *([0-9a-f]+):\tlea .*# ([0-9a-f]+)", code, re.MULTILINE):
        if name := re.compile(rb"(cuda[A-Z]\w+)\0").match(data, int(operand, 16)):
            names.setdefault(starts[bisect.bisect(starts, int(place, 16)) - 1], name[1].decode())
    return {name: start for start, name in names.items()}


@pytest.fixture(scope="module")
def runtime(programs):
    """The variables that `standins/real_rmm.py` reads."""
    if platform.machine() != "x86_64":
        pytest.skip("RMM's runtime is redirected with x86-64 code")
    try:
        files = importlib.metadata.files("librmm-cu13")
    except importlib.metadata.PackageNotFoundError:
        lacks_a_tool("no RMM")
    library = next(file.locate() for file in files if file.name == "librmm.so")
    stand_in = programs.build("torch_runtime", "-shared", "-fPIC", name="libcudart.so.rmm")
    return {"STANDIN_RUNTIME": stand_in, "STANDIN_RMM_ENTRIES": json.dumps(entry_points(library))}


@pytest.fixture
def with_rmm(managed, runtime):
    return lambda program, **options: managed(
        PRELUDE + textwrap.dedent(program), runtime, **options
    )


def test_importing_starts_no_driver_and_changes_no_resource(with_rmm):
    with_rmm("""
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
        assert type(rmm.mr.get_per_device_resource(0)) is rmm.mr.CudaMemoryResource
    """).passed_quietly()


def test_buffers_are_pooled_and_named_and_keep_their_data(with_rmm):
    with_rmm("""
        table, line = rmm.DeviceBuffer(size=64 * MIB), sys._getframe().f_lineno
        assert pooled_mib() == 64
        (site,) = accounts.check_sums()["sites"]
        assert (site["library"], site["purpose"], site["place"]["line"]) == ("RMM", None, line)
        accounts.kept_by("global", "global `table`", "Delete `table`")
        word, copy = rmm.DeviceBuffer.to_device(b"tide"), ctypes.create_string_buffer(4)
        call("cuMemcpyDtoH_v2", copy, ctypes.c_uint64(word.ptr), ctypes.c_size_t(4))
        assert copy.raw == b"tide"
        assert on_a_thread(lambda: rmm.DeviceBuffer(size=8 * MIB).size) == 8 * MIB
    """).passed_quietly()


def test_what_rmm_frees_cupy_can_have_and_the_reverse(with_rmm):
    with_rmm("""
        import cupy
        for allocate in [lambda size: rmm.DeviceBuffer(size=size), cupy.cuda.alloc] * 2:
            block = allocate(800 * MIB)
            assert pooled_mib() == 800
            del block
            assert ebbtide.stats().held_bytes >= 800 * MIB
    """).passed_quietly()


def test_a_free_still_waits_for_work_on_every_stream(with_rmm):
    with_rmm("""
        buffers = [rmm.DeviceBuffer(size=64 * MIB)]
        assert pooled_mib() == 64
        freeing = threading.Thread(target=buffers.clear)
        with gpu_busy():
            freeing.start()
            freeing.join(0.3)
            assert freeing.is_alive()
        freeing.join()
        assert pooled_mib() == 0
    """).passed_quietly()


def test_each_card_has_its_own_buffers(with_rmm):
    program = """
        first = rmm.DeviceBuffer(size=16 * MIB)
        use_card(1)
        second = rmm.DeviceBuffer(size=32 * MIB)
        assert (pooled_mib(0), pooled_mib(1)) == (16, 32)
        del first
        assert (pooled_mib(0), pooled_mib(1)) == (0, 32)
    """
    with_rmm(program, cards=2).passed_quietly()


@pytest.mark.parametrize(
    "choice",
    [
        "rmm.reinitialize(pool_allocator=True, initial_pool_size=16 * MIB)",
        "choose(rmm.mr.PoolMemoryResource(rmm.mr.get_current_device_resource(), 16 * MIB))",
        "choose(rmm.mr.ArenaMemoryResource(rmm.mr.CudaMemoryResource(), 256 * MIB))",
        "choose(rmm.mr.FixedSizeMemoryResource(rmm.mr.CudaMemoryResource(), 64 * MIB, 1))",
    ],
    ids=["reinitialize", "pool", "arena", "fixed size"],
)
def test_a_pool_that_the_user_chooses_stays_with_the_driver(with_rmm, choice):
    with_rmm(f"""
        choose = rmm.mr.set_current_device_resource
        {choice}
        chosen = [rmm.DeviceBuffer(size=64 * MIB) for _ in range(2)]
        assert pooled_mib() == 0 and ebbtide.stats().forwarded_bytes >= 128 * MIB
        sites = ebbtide.why()["cards"][0]["sites"]
        assert {{(each["library"], each["purpose"]) for each in sites}} == {{
            ("RMM", "RMM's own pool")
        }}, sites
        rmm.reinitialize()
        plain = rmm.DeviceBuffer(size=32 * MIB)
        assert pooled_mib() == 32
    """).passed_quietly()


def test_statistics_see_pooled_buffers(with_rmm):
    with_rmm("""
        rmm.statistics.enable_statistics()
        table = rmm.DeviceBuffer(size=64 * MIB)
        assert (pooled_mib(), rmm.statistics.get_statistics().current_bytes) == (64, 64 * MIB)
    """).passed_quietly()


def test_pool_none_only_counts(with_rmm):
    program = """
        table = rmm.DeviceBuffer(size=64 * MIB)
        assert (pooled_mib(), accounts.library("RMM")["live_bytes"]) == (0, 64 * MIB)
    """
    with_rmm(program, pool="none").passed_quietly()


def test_a_failure_is_rmms_own_error_with_a_report(with_rmm):
    program = """
        table = rmm.DeviceBuffer(size=600 * MIB)
        rmm.DeviceBuffer(size=600 * MIB)
    """
    stderr = with_rmm(program, status=1).stderr
    assert "MemoryError: std::bad_alloc: out_of_memory" in stderr
    assert stderr.count("ebbtide: out of memory on GPU 0") == 1
    assert re.search(r"RMM +program.py:\d+ +kept by global `table`", stderr), stderr
    assert re.search(r"came from RMM at program.py:\d+.*--spill", stderr), stderr


def test_a_late_install_names_earlier_buffers_and_pools_later_ones(python, runtime):
    program = PRELUDE + textwrap.dedent("""
        early = rmm.DeviceBuffer(size=64 * MIB)
        ebbtide.install()
        late = rmm.DeviceBuffer(size=32 * MIB)
        assert (pooled_mib(), accounts.library("RMM")["live_bytes"]) == (32, 96 * MIB)
        del early
        assert accounts.library("RMM")["live_bytes"] == 32 * MIB
    """)
    (message,) = python.plain(program, runtime).messages
    assert message.startswith("ebbtide: managing RMM; ")


def test_a_late_install_says_that_it_keeps_the_users_resource(python, runtime):
    program = PRELUDE + textwrap.dedent("""
        rmm.reinitialize(pool_allocator=True, initial_pool_size=16 * MIB)
        ebbtide.install()
        table = rmm.DeviceBuffer(size=64 * MIB)
        assert pooled_mib() == 0
    """)
    messages = python.plain(program, runtime).messages
    assert messages[-1] == "ebbtide: RMM: it keeps the resource that you set"
