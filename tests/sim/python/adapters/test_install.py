"""`install()` hooks a running process, and manages its children."""

import textwrap

import pytest

from support.nvml import nvml_and_driver

# Classic BPF for seccomp on x86-64. Each filter makes one system call fail with EPERM.
FORBID = """
import struct
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, THIRD_ARGUMENT, REFUSE, ALLOW = 0, 32, 0x50001, 0x7FFF0000
def forbid(number, bits):
    "Where the call's third argument has any of the bits."
    steps = [(LOAD, 0, 0, NUMBER), (IF_EQUAL, 0, 3, number), (LOAD, 0, 0, THIRD_ARGUMENT),
             (IF_ANY_BIT, 0, 1, bits), (RETURN, 0, 0, REFUSE), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    NO_NEW_PRIVS, SECCOMP, FILTER = 38, 22, 2
    assert prctl(NO_NEW_PRIVS, 1, zero, zero, zero) == 0
    assert prctl(SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
def forbid_mprotect_to_executable(): forbid(10, 4)
def forbid_pwrite(): forbid(18, 0xFFFFFFFF)
"""


@pytest.mark.parametrize("first_seed", [0, 8, 16])
def test_installing_while_eight_threads_call_the_driver(python, programs, first_seed):
    library = programs.build("busy_threads", "-shared", "-fPIC", name="libbusy_threads.so")
    python.plain(f"""
        import ebbtide
        # Neither the driver nor our library is loaded yet, so each child starts afresh.
        for seed in range({first_seed}, {first_seed} + 8):
            if os.fork() == 0:
                threads = ctypes.CDLL({str(library)!r})
                threads.begin(seed)
                ebbtide.install(pool=["auto", "all"][seed % 2], limit=[None, "90%"][seed // 2 % 2])
                threads.let_them_work()
                ebbtide._caches.give_back(0.01)
                threads.let_them_work()
                live_bytes, stats = threads.end(), ebbtide.stats()
                assert stats.live_bytes == live_bytes, (seed, live_bytes, stats)
                sys.exit()
            assert os.wait()[1] == 0, seed
    """)


@pytest.mark.parametrize("peer_access", ["before", "after"])
@pytest.mark.parametrize("work", ["read", "copy"])
def test_cupys_calls_for_two_cards(python, work, peer_access):
    """As `b = a + 1` and `a = a.copy()` are, under `with Device(1)`, for an `a` on card 0."""
    program = f"""
        import cupy, ebbtide
        word, size = ctypes.c_uint64, ctypes.c_size_t(8 * MIB)
        contexts = [word(use_card(card) or ask("cuCtxGetCurrent")) for card in (0, 1)]
        def enable_peer_access():
            accessing = {int(work == "read")}
            use_card(accessing)
            call("cuCtxEnablePeerAccess", contexts[1 - accessing], 0)
        def filled(card, value):
            use_card(card)
            array = cupy.cuda.alloc(size.value)
            call("cuMemsetD8_v2", word(array.ptr), value, size)
            call("cuCtxSynchronize")
            return array

        if {peer_access == "before"}: enable_peer_access()
        ebbtide.install()
        a, b = filled(0, 7), filled(1, 0)
        assert [ebbtide.stats(card).forwarded_bytes for card in (0, 1)] == [0, 0]
        if {peer_access == "after"}: enable_peer_access()
        use_card(1)
        if {work == "read"}:
            call("cuMemcpyDtoDAsync_v2", word(b.ptr), word(a.ptr), size, None)
        else:
            with gpu_busy() as stream:
                ends = word(b.ptr), contexts[1], word(a.ptr), contexts[0]
                call("cuMemcpyPeerAsync", *ends, size, stream)
                del a
                ebbtide._caches.give_back(0.1)
                # Card 0 is idle, but its page must stay until card 1 has read it.
                assert ebbtide.stats(0).held_bytes >= size.value
        use_card(1)
        call("cuCtxSynchronize")
        last = word(b.ptr + size.value - 1)
        assert ask("cuMemcpyDtoH_v2", last, ctypes.c_size_t(1), kind=ctypes.c_ubyte) == 7
    """
    python.plain(program, cards=2)


@pytest.mark.parametrize(
    "first", ["ebbtide.stats()", "ebbtide.map(lambda chunk: chunk, numpy.arange(9))"]
)
def test_pool_and_spill_apply_after_another_call_has_hooked_the_driver(python, first):
    outcome = python.plain(f"""
        import ebbtide, numpy
        {first}
        malloc(8 * MIB)
        assert ebbtide.stats().forwarded_bytes == 8 * MIB
        ebbtide.install(pool="all", spill="256MiB", limit="128MiB")
        malloc(8 * MIB), malloc(200 * MIB)
        stats = ebbtide.stats()
        assert stats.forwarded_bytes == 8 * MIB, stats
        assert stats.spilled_bytes == 216 * MIB + stats.context_bytes - 128 * MIB, stats
    """)
    assert "too late" not in outcome.stderr


CHILDREN = """
import ebbtide, multiprocessing, subprocess
def probe():
    import cupy
    kept = cupy.cuda.alloc(100 * MIB)
    assert ebbtide.stats().live_bytes > ebbtide.stats().forwarded_bytes
    try: cupy.cuda.alloc(300 * MIB)
    except MemoryError: sys.exit(3)
def start(method):
    "Gives a call that lets the child go on, and says whether it got 400 MiB."
    if method == "subprocess":
        command = [sys.executable, "-c", "import program; program.probe()"]
        return lambda: fitted(subprocess.run(command, cwd=os.path.dirname(__file__)).returncode)
    context = multiprocessing.get_context(method)
    go_on = context.Event()
    child = context.Process(target=when, args=[go_on], daemon=True)
    child.start()
    return lambda: (go_on.set(), child.join()) and fitted(child.exitcode)
def when(event): event.wait(), probe()
def fitted(status): return {0: True, 3: False}[status]
if __name__ == "__main__":
"""


@pytest.fixture
def with_children(python, programs, tmp_path):
    """Runs a program whose children have the same card, and NVML to tell their memory apart."""
    env = nvml_and_driver(programs, "process") | {"EBBTIDE_SIM_STATE": tmp_path / "cards"}
    return lambda text: python.plain(CHILDREN + textwrap.indent(textwrap.dedent(text), "    "), env)


@pytest.mark.parametrize("method", ["subprocess", "spawn", "fork"])
def test_a_python_child_is_managed_and_shares_the_limit(with_children, method):
    program = f"""
        ebbtide.install(limit="600MiB")
        # No fork can use CUDA once its parent has.
        first, second = start({method!r}), start({method!r})
        block = malloc(300 * MIB)
        assert not first()
        free(block)
        assert second()
    """
    with_children(program)


def test_a_c_program_is_managed_and_shares_the_limit(with_children, programs):
    program = f"""
        ebbtide.install(limit="600MiB")
        malloc(300 * MIB)
        orders = "enter 0\\ntake 100 plain\\ntake 300 plain\\n"
        command = [{str(programs.build("tenant"))!r}, "obey"]
        answers = subprocess.check_output(command, input=orders, text=True)
        assert answers.split()[:3] == ["0", "1", "0"], answers
    """
    with_children(program)


@pytest.mark.parametrize(
    ("change", "limit_mib"),
    [("install(limit='990MiB')", 990), ("set_limit('990MiB')", 990), ("set_limit(None)", 0)],
)
def test_the_limit_can_be_raised_or_lifted_for_later_children_too(with_children, change, limit_mib):
    program = f"""
        ebbtide.install(limit="300MiB")
        with raises(DriverError, "2"): malloc(400 * MIB)
        ebbtide.{change}
        assert ebbtide.stats().limit_bytes == ({limit_mib} * MIB or None)
        malloc(400 * MIB)
        assert start("subprocess")()
    """
    with_children(program)


def test_where_code_cannot_be_written_it_says_one_line_and_the_program_goes_on(python):
    program = """
        import cupy, ebbtide
        arrays = [cupy.cuda.alloc(MIB)]
        forbid_mprotect_to_executable(), forbid_pwrite()
        ebbtide.install(limit="64MiB")
        ebbtide.install()
        arrays.append(cupy.cuda.alloc(100 * MIB))
        assert type(cupy.get_default_memory_pool()) is cupy.cuda.MemoryPool
    """
    (message,) = python.plain(FORBID + textwrap.dedent(program)).messages
    assert "nothing is managed" in message and "`ebbtide run`" in message


def test_where_only_mprotect_is_refused_it_works(python):
    program = """
        import ebbtide
        malloc(32 * MIB)
        forbid_mprotect_to_executable()
        ebbtide.install(limit="128MiB")
        malloc(32 * MIB)
        assert ebbtide.stats().live_bytes == 64 * MIB
        with raises(DriverError, "2"): malloc(64 * MIB)
    """
    assert "hook" not in python.plain(FORBID + textwrap.dedent(program)).stderr


@pytest.mark.parametrize("has_a_breakpoint", [False, True])
def test_a_function_that_cannot_be_hooked_stops_moves_and_nothing_else(python, has_a_breakpoint):
    python.plain(f"""
        import cupy, ebbtide
        function = ctypes.CDLL("libcuda.so.1").cuMemsetD16_v2
        with open("/proc/self/mem", "wb", buffering=0) as memory:
            memory.seek(ctypes.cast(function, ctypes.c_void_p).value)
            memory.write(b"\\xcc" * {has_a_breakpoint})
        ebbtide.install(spill="1GiB")
        arrays = [cupy.cuda.alloc(600 * MIB) for _ in range(2)]
        figures = ebbtide.stats()
        assert figures.spilled_bytes > 0 and (figures.moved_out_bytes == 0) == {has_a_breakpoint}
    """)
