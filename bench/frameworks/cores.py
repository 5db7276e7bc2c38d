"""Where the workers run. Cores differ from moment to moment, so every variant gets the same."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_CORES = sorted(os.sched_getaffinity(0))
_ENOUGH = len(_CORES) >= 8

_SPIN = """
import os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
while os.getppid() == int(sys.argv[2]): sum(range(10000))
"""


def _working() -> tuple[int, int]:
    """The main thread's core, and that of PyTorch's backward pass."""
    return _CORES[-1], _CORES[-3]


def pin_threads() -> None:
    """The calling process's other threads share three more."""
    if not _ENOUGH:
        return
    main, backward = _working()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if int(task.name) == os.getpid():
                cores = [main]
            elif (task / "comm").read_text().startswith("pt_autograd"):
                cores = [backward]
            else:
                cores = _CORES[-7:-4]
            os.sched_setaffinity(int(task.name), cores)


@contextlib.contextmanager
def kept_awake() -> Iterator[None]:
    """A virtual core that idles comes back cold, which scatters the times of a training step.

    So the working cores get a loop, of a class that runs only when nothing else can.
    """
    if not _ENOUGH:
        yield
        return
    loops = [
        subprocess.Popen([sys.executable, "-c", _SPIN, str(core), str(os.getpid())])
        for core in _working()
    ]
    try:
        # This process polls NVML, and must not do so on a worker's core.
        os.sched_setaffinity(0, _CORES[:-7])
        yield
    finally:
        os.sched_setaffinity(0, _CORES)
        for loop in loops:
            loop.kill()
            loop.wait()
