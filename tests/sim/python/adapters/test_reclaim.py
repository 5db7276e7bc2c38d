"""What a refused CuPy or Numba request leaves in a recording, and what can interrupt it."""

import textwrap

import pytest
from surroundings import needs_numba

from support.sites import report_on

CUPY = "import cupy; make, Refusal = cupy.ndarray, MemoryError\n"
NUMBA = """
from numba import cuda
make, Refusal = lambda size: cuda.device_array(size, "u1"), cuda.cudadrv.driver.CudaAPIError
"""
each_allocator = pytest.mark.parametrize(
    ("start", "pool"),
    [
        pytest.param(CUPY, "auto", id="CuPy"),
        pytest.param(NUMBA, "none", id="Numba", marks=needs_numba),
        pytest.param(NUMBA, "auto", id="pooled Numba", marks=needs_numba),
    ],
)


@each_allocator
def test_only_a_request_that_fails_is_a_failure_and_it_is_one(python, tmp_path, start, pool):
    may_spill = (start, pool) != (NUMBA, "none")
    program = f"""
        import torch
        gc.disable()
        torch.Tensor(600 * MIB)
        Cycle(make(600 * MIB))
        kept = make(900 * MIB)
        if {may_spill}:
            spilled = make(100 * MIB)
            stats = ebbtide.stats()
            assert stats.spilled_bytes > 0 and stats.live_bytes + stats.spilled_bytes == 1000 * MIB
        # Numba asks a second time, and that is the same request however slow reclaim is.
        gc.callbacks.append(lambda *_: time.sleep({0 if may_spill else 0.55}))
        with raises(Refusal): make(500 * MIB)
        gc.callbacks.clear()
    """
    env = {"EBBTIDE_RECORD": tmp_path / "run.ebb"}
    python.installed(start + textwrap.dedent(program), env, pool=pool, spill="128MiB")
    (recording,) = report_on(tmp_path / "run.ebb")["recordings"]
    failures = [(each["count"], each["asked_bytes"]) for each in recording["cards"][0]["failures"]]
    assert failures == [(1, 500 << 20)]


@each_allocator
def test_a_signal_during_reclaim_is_not_lost(python, start, pool):
    program = """
        import signal, torch
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        empty_cache = torch.cuda.empty_cache
        for number, error in (signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit):
            torch.cuda.empty_cache = lambda: (empty_cache(), signal.raise_signal(number))
            torch.Tensor(600 * MIB)
            with raises(error): make(600 * MIB)
            ebbtide.trim()
            assert ebbtide.stats().held_bytes == 0
        make(600 * MIB)
    """
    python.installed(start + textwrap.dedent(program), pool=pool).passed_quietly()


@pytest.mark.parametrize(
    "start",
    [
        pytest.param("make, Refusal = lambda size: free(malloc(size)), DriverError\n", id="ctypes"),
        pytest.param(CUPY, id="CuPy"),
        pytest.param(NUMBA, id="Numba", marks=needs_numba),
    ],
)
def test_daemon_threads_may_allocate_while_python_exits(python, start):
    program = """
        def allocate(size):
            while True:
                try: make(size)
                except Refusal: pass
                steps.append(None)
        for _ in range(4):
            if os.fork() == 0:
                ebbtide.install()
                steps, kept = [], malloc(600 * MIB)
                for size in (512, 512, 8 * MIB, 600 * MIB):
                    threading.Thread(target=allocate, args=[size], daemon=True).start()
                eventually(lambda: len(steps) > 50)
                sys.exit(7)
            assert (status := os.waitstatus_to_exitcode(os.wait()[1])) == 7, status
    """
    python.plain("import ebbtide\n" + start + textwrap.dedent(program))
