"""Runs one harness process, within a time limit."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .allocators import Allocator

# One measurement: its figures by name, or "error" and the reason.
Record = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What a process reported, and why it stopped if it did not finish."""

    records: list[Record]
    error: str | None = None
    killed: bool = False


@dataclass(frozen=True)
class Harness:
    allocator: Allocator
    executable: Path
    bin_dir: Path

    def run(self, section: str, traces: Sequence[Path], timeout_s: float) -> Outcome:
        launcher = [] if self.allocator.is_peer else [str(self.bin_dir / "ebbtide"), "run", "--"]
        try:
            child = subprocess.Popen(
                [*launcher, str(self.executable), section, *map(str, traces)],
                env={**os.environ, **self.allocator.env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                # A group of its own, so that a time-out also ends what the launcher started.
                start_new_session=True,
            )
        except OSError as error:
            return Outcome([], str(error))
        try:
            output, messages = child.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            return Outcome(_records(_kill(child)), f"timed out after {timeout_s:.0f} s", True)
        except KeyboardInterrupt:
            _kill(child)
            raise
        if child.returncode == 0:
            return Outcome(_records(output))
        last_words = " ".join(messages.strip().splitlines()[-4:])[:300]
        return Outcome(_records(output), f"{last_words} (exit status {child.returncode})".strip())


def _kill(child: "subprocess.Popen[str]") -> str:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    try:
        return child.communicate(timeout=10)[0]
    except subprocess.TimeoutExpired:
        return ""


def _records(output: str) -> list[Record]:
    return [json.loads(line) for line in output.splitlines() if line[:2] + line[-1:] == '{"}']
