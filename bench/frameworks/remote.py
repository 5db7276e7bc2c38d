"""The parent's handle on a worker process."""

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .catalogue import CONTROL, INSTALLED, RECORDING, STOCK

_SETTINGS = {
    "PYTHONFAULTHANDLER": "1",
    "PYTHONHASHSEED": "0",
    # Thread pools of waiting workers would spin on the cores of the one that is timed.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # Stock JAX would take three quarters of the card from under the other workers.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Tuning on a card that others use picks kernels by chance, and other ones for each variant.
    # Untuned, XLA's own matrix kernels are many times slower than cuBLAS's.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
}
# Their defaults are what is measured.
_CLEARED = ("EBBTIDE_", "XLA_PYTHON_CLIENT_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_")


class WorkerError(Exception):
    pass


def _environment() -> dict[str, str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith(_CLEARED)}
    inherited = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([str(Path(__file__).resolve().parents[1]), *inherited])
    return env | _SETTINGS | {"PYTHONPATH": path}


class Worker:
    START_S = 120
    COMMAND_S = 30

    def __init__(self, workload: str, variant: str) -> None:
        self.workload, self.variant = workload, variant
        # What its first answer says of its program.
        self.shape: dict[str, Any] = {}
        self.error: str | None = None
        self._folder = tempfile.TemporaryDirectory()
        recording = ["--record", f"{self._folder.name}/recording"]
        options = recording if variant == RECORDING else ["--pool", variant]
        is_bare = variant in (STOCK, CONTROL, INSTALLED)
        launcher = [] if is_bare else ["ebbtide", "run", *options, "--"]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`__exit__` closes it)
        self._child = subprocess.Popen(
            [*launcher, sys.executable, "-m", "frameworks.worker", workload, variant],
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        self.pid = self._child.pid

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()
        self._folder.cleanup()

    def ask(self, command: str) -> dict[str, Any]:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(f"{command}\n".encode())
        return self.answer(until=time.monotonic() + self.COMMAND_S)

    def answer(self, until: float) -> dict[str, Any]:
        answers = self._child.stdout
        assert answers
        in_time = select.select([answers], [], [], max(0, until - time.monotonic()))[0]
        if in_time and (line := answers.readline()):
            return dict(json.loads(line))
        self.stop()
        self._log.seek(0)
        self.error = self._log.read().decode(errors="replace")[-6000:] or "it gave no answer"
        raise WorkerError(f"{self.workload} ({self.variant}) has failed:\n{self.error}")

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
