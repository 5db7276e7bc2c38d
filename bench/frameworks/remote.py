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

from .catalogue import EXPANDABLE, INSTALLED, MANAGED, RECORDING

# The commands, other than a slice's number.
FIRST_RUN, WARM_UP, REST, FIGURES = "first run", "warm up", "rest", "figures"
START_S = 120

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


def timeout_s(command: str) -> float:
    return 60 if command == FIRST_RUN else 20


def environment(variant: str) -> dict[str, str]:
    env = {name: text for name, text in os.environ.items() if not name.startswith(_CLEARED)}
    if variant == EXPANDABLE:
        env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    inherited = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join([str(Path(__file__).resolve().parents[1]), *inherited])
    return env | _SETTINGS | {"PYTHONPATH": path}


class Worker:
    def __init__(self, workload: str, *variants: str) -> None:
        self._title = f"{workload} ({', '.join(variants)})"
        # What its first answer says of its program.
        self.shape: dict[str, Any] = {}
        self.error: str | None = None
        self._folder = tempfile.TemporaryDirectory()
        variant = variants[0]
        options = ["--record", f"{self._folder.name}/recording"] if variant == RECORDING else []
        is_launched = variant in MANAGED and variant != INSTALLED
        launcher = ["ebbtide", "run", *options, "--"] if is_launched else []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`__exit__` closes it)
        self._child = subprocess.Popen(
            [*launcher, sys.executable, "-m", "frameworks.worker", workload, *variants],
            env=environment(variant),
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

    def tell(self, variant: str, command: str) -> None:
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(f"{json.dumps([variant, command])}\n".encode())

    def ask(self, variant: str, command: str) -> dict[str, Any]:
        self.tell(variant, command)
        return self.answer(until=time.monotonic() + timeout_s(command))

    def answer(self, until: float) -> dict[str, Any]:
        answers = self._child.stdout
        assert answers
        in_time = select.select([answers], [], [], max(0, until - time.monotonic()))[0]
        if in_time and (line := answers.readline()):
            return dict(json.loads(line))
        self.stop()
        self._log.seek(0)
        self.error = self._log.read().decode(errors="replace")[-6000:] or "it gave no answer"
        raise WorkerError(f"{self._title} has failed:\n{self.error}")

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
