"""Times steps, with what ebbtide has moved during each, and prints them as rows."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

from suite.tables import verdict

GIB = 1 << 30
HEADER = (
    "| case | compared with, ms | ms | ratio | target | moved, GiB | moving, ms | on the host, GiB "
    "| every step, ms |\n|-|-:|-:|-:|-|-:|-:|-:|-|"
)


@dataclass(frozen=True)
class Step:
    time_ms: float
    moving_ms: float
    moved_bytes: int
    # At its end.
    spilled_bytes: int


class Stopwatch:
    """Each lap is a step. The caller waits for the GPU first."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._stats = import_module("ebbtide").stats
        self.start()

    def start(self) -> None:
        self._before, self._began = self._stats(), time.perf_counter()

    def lap(self) -> None:
        time_ms, now = (time.perf_counter() - self._began) * 1e3, self._stats()
        moving_ms = (now.moving_ns - self._before.moving_ns) / 1e6
        moved_bytes = now.moved_out_bytes - self._before.moved_out_bytes
        moved_bytes += now.moved_back_bytes - self._before.moved_back_bytes
        self.steps.append(Step(time_ms, moving_ms, moved_bytes, now.spilled_bytes))
        self.start()


def timed(step: Callable[[], object], count: int) -> list[Step]:
    watch = Stopwatch()
    for _ in range(count):
        step()
        watch.lap()
    return watch.steps


def median_ms(steps: Sequence[Step]) -> float:
    return statistics.median(step.time_ms for step in steps)


def print_row(
    title: str,
    baseline_ms: float,
    steps: Sequence[Step],
    first: int,
    target: float | None = None,
    summary: Callable[[list[float]], float] = statistics.mean,
) -> None:
    """The figures are for one step, from number `first` on."""
    judged = steps[first - 1 :]
    time_ms = summary([step.time_ms for step in judged])
    ratio = time_ms / baseline_ms
    cells = (
        f"{title}, from step {first}",
        f"{baseline_ms:.2f}",
        f"{time_ms:.2f}",
        f"{ratio:.2f}",
        verdict(f"≤ {target}", ratio <= target) if target else "",
        f"{statistics.mean(step.moved_bytes for step in judged) / GIB:.2f}",
        f"{statistics.mean(step.moving_ms for step in judged):.0f}",
        f"{judged[-1].spilled_bytes / GIB:.2f}",
        " ".join(f"{step.time_ms:.1f}" for step in steps),
    )
    print(f"| {' | '.join(cells)} |", flush=True)
