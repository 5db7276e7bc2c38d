"""Each figure beside its target."""

from collections.abc import Callable
from typing import Any

import numpy as np

import ebbtide
from ebbtide._streaming import _engine

from . import sides
from .data import GIB, MIB, Array, Data, seconds
from .sides import cupy

RUNS = 3
# Enough to choose a loop's chunk size by.
_TRIAL_BYTES = 2 * GIB


class Report:
    def __init__(self) -> None:
        self.figures: dict[str, float] = {}

    def add(self, name: str, figure: float, unit: str, note: str = "") -> float:
        self.figures[name] = figure
        print(f"{name:<52}{figure:9.2f} {unit:<5} {note}".rstrip(), flush=True)
        return figure

    def judge(self, name: str, ratio: float, least: float = 0, most: float = float("inf")) -> None:
        target = f"at least {least}" if least else f"at most {most}"
        self.add(
            name, ratio, "x", f"target: {target}, {'met' if least <= ratio <= most else 'MISSED'}"
        )


def _overlap(report: Report, data: Data, kind: str, transfer: float) -> None:
    kernel = sides.slow_add(transfer)
    alone = sides.compute_rate(kernel, data.source.nbytes)
    report.add(f"{kind}: a slow kernel alone", alone, "GB/s")
    both = report.add(
        f"{kind}: map of that kernel", data.rate(sides.mapped(kernel), runs=2), "GB/s"
    )
    report.judge(f"{kind}: its time / the longer of the two", min(alone, transfer) / both, most=1.2)


def pinned(report: Report, data: Data) -> None:
    """The ceilings are the better of those from our pinned memory and from the driver's."""
    ours = sides.ceilings(data.source, data.out)
    with sides.stock_pool():
        theirs = sides.ceilings(sides.driver_pinned(GIB), sides.driver_pinned(GIB))
    for name, first, second in zip(("one way", "two ways"), ours, theirs, strict=True):
        note = f"pinned_empty {first:.1f}, cudaHostAlloc {second:.1f}"
        report.add(f"ceiling, {name}", max(first, second), "GB/s", note)
    by_size = {mib: data.rate(sides.two_streams(mib * MIB, False), runs=2) for mib in (16, 64, 256)}
    report.add("pinned: two-stream loop", max(by_size.values()), "GB/s", _by_size(by_size))
    rate = report.add("pinned: map", data.rate(sides.mapped(), runs=RUNS), "GB/s")
    report.judge("pinned: map / two-way ceiling", rate / report.figures["ceiling, two ways"], 0.9)
    _overlap(report, data, "pinned", rate)


def _by_size(rates: dict[int, float]) -> str:
    return "by MiB in a chunk: " + ", ".join(f"{mib}: {rate:.1f}" for mib, rate in rates.items())


def memory(report: Report, data: Data) -> None:
    held: list[int] = []
    slots_bytes = 0

    def kernel(x: Any, constant: np.float32) -> Any:
        temporaries = [x + constant for _ in range(10)]
        held.append(ebbtide.stats().held_bytes)
        return temporaries[-1]

    def side(source: Array, out: Array, constant: np.float32) -> None:
        nonlocal slots_bytes
        sides.mapped(kernel)(source, out, constant)
        # The process is idle while the results are checked, and gives its slots back.
        slots_bytes = _engine.pinned_bytes()

    taken = []
    for nbytes in (max(data.source.nbytes // 10, GIB), data.source.nbytes):
        ebbtide.trim()
        held.clear()
        rate = data.rate(side, nbytes)
        taken.append((max(held), slots_bytes))
        note = f"{max(held) / MIB:.0f} MiB on the card, {slots_bytes / MIB:.0f} MiB pinned"
        report.add(f"temporaries of 10 times the input, {nbytes / GIB:.1f} GiB", rate, "GB/s", note)
    for name, small, large in zip(("GPU", "pinned"), *taken, strict=True):
        report.judge(f"{name} memory for the larger / for the smaller", large / small, most=1)


def _plain_trials(data: Data, frees: bool) -> dict[int, float]:
    def trial(chunk_bytes: int) -> float:
        loop = sides.plain_loop(chunk_bytes, frees)
        # CuPy pins a staging buffer for each new size, which a long run pays for only once.
        data.rate(loop, chunk_bytes)
        rate = data.rate(loop, _TRIAL_BYTES)
        cupy.cuda.get_allocator().__self__.free_all_blocks()
        return rate

    return {mib: trial(mib * MIB) for mib in (4, 16, 64, 256, 1024)}


def pageable(report: Report, data: Data) -> None:
    ebbtide.trim()
    with sides.stock_pool():
        by_size = _plain_trials(data, frees=True)
        best = max(by_size, key=by_size.__getitem__)
        # `map` gets the best of several runs, so the loop gets its trial if that was faster.
        plain = max(data.rate(sides.plain_loop(best * MIB)), by_size[best])
        report.add("pageable: plain CuPy loop", plain, "GB/s", _by_size(by_size))
        by_size = _plain_trials(data, frees=False)
        keeping = max(by_size.values())
        report.add("pageable: the same, never freeing (2 GiB)", keeping, "GB/s", _by_size(by_size))
        by_size = {
            mib: data.rate(sides.two_streams(mib * MIB, True), _TRIAL_BYTES) for mib in (4, 64)
        }
        report.add(
            "pageable: two-stream loop (2 GiB)", max(by_size.values()), "GB/s", _by_size(by_size)
        )
    rate = report.add("pageable: map", data.rate(sides.mapped(), runs=RUNS), "GB/s")
    report.judge("pageable: map / plain loop", rate / plain, 4.5)
    report.add("pageable: map / the loop that never frees", rate / keeping, "x")
    _overlap(report, data, "pageable", rate)


def reduction(report: Report, data: Data) -> None:
    rate = report.add("pageable: reduce", data.sum_rate(sides.summed, runs=RUNS), "GB/s")
    report.judge(
        "pageable: reduce / one-way ceiling", rate / report.figures["ceiling, one way"], 0.7
    )


def small_arrays(report: Report) -> None:
    arrays = [np.full(1024, number, np.float32) for number in range(1000)]

    pool = cupy.cuda.MemoryPool()

    def one_by_one() -> list[Any]:
        with cupy.cuda.using_allocator(pool.malloc):
            return [cupy.asarray(each) for each in arrays]

    def milliseconds(upload: Callable[[], list[Any]]) -> float:
        found: list[Any] = []

        def timed() -> None:
            found.extend(upload())
            sides.wait()

        time_s = seconds(timed)
        if not np.array_equal([each.get() for each in found], arrays):
            raise AssertionError("the uploaded arrays are not NumPy's")
        return 1000 * time_s

    # They take turns, since the host's pace changes from moment to moment.
    uploads = one_by_one, lambda: ebbtide.upload(arrays, framework="cupy")
    turns = [[milliseconds(upload) for upload in uploads] for _ in range(20)]
    theirs, ours = (
        report.add(f"1,000 arrays of 4 KiB: {name}", min(times), "ms")
        for name, times in zip(("cupy.asarray", "upload"), zip(*turns, strict=True), strict=True)
    )
    report.judge("1,000 arrays of 4 KiB: cupy.asarray / upload", theirs / ours, 5)
