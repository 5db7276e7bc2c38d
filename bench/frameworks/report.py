"""The results as Markdown. bench/README.md says what each figure is."""

import statistics
from collections.abc import Iterator
from typing import Any

from suite.tables import verdict

from .catalogue import (
    EXPANDABLE,
    LEAST_LIVE_SHARE,
    MOST_HELD_RATIO,
    RUN,
    STOCK,
    WORKLOADS,
    Workload,
)
from .team import Outcomes

_TIME_HEADER = (
    "| workload | variant | without | with | ratio | spread | all time | target "
    "| peak held, without | peak held, with |\n|-|-|-:|-:|-:|-:|-:|-|-:|-:|"
)
_COMPARED = (STOCK, EXPANDABLE, RUN)
_MEMORY_HEADER = (
    "Peak live ÷ peak held, less the context:\n\n"
    f"| workload | peak live | context | {' | '.join(_COMPARED)} | held ÷ expandable | target |\n"
    "|-|-:|-:|-:|-:|-:|-:|-|"
)

# One variant's outcome in each team.
Side = list[dict[str, Any]]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def _size(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes else ""


def _slices_s(outcome: dict[str, Any]) -> list[float]:
    return [time_s for run in outcome["runs"] for time_s in run]


def _ratio_and_spread(without: Side, with_it: Side) -> tuple[float, list[float]]:
    teams = [
        [ours / theirs for theirs, ours in zip(_slices_s(first), _slices_s(second), strict=True)]
        for first, second in zip(without, with_it, strict=True)
    ]
    samples = sorted(ratio for team in teams for ratio in team)
    if len(teams) > 1:
        return statistics.median(samples), [statistics.median(team) for team in teams]
    # The ranks between which the true median lies, 19 times in 20, were the slices independent.
    rank = max(int(len(samples) / 2 - 0.98 * len(samples) ** 0.5), 0)
    return statistics.median(samples), [samples[rank], samples[-1 - rank]]


def _time_cells(workload: Workload, variant: str, without: Side, with_it: Side) -> list[str]:
    sides = without, with_it
    units_s = [
        [sum(run) / each["units"] for each in side for run in each["runs"]] for side in sides
    ]
    peaks_bytes = [max(each["peak_bytes"] for each in side) for side in sides]
    ratio, spread = _ratio_and_spread(*sides)
    all_time = sum(units_s[1]) / sum(units_s[0])
    verdicts = []
    if (target := workload.target_of(variant)) is not None:
        # Moving pages costs time on few slices, which a median would hide.
        judged = max(ratio, all_time) if workload.varies else ratio
        verdicts.append(verdict(f"≤ {target:.4g}", judged <= target))
        if (most_bytes := workload.most_extra_bytes) and all(peaks_bytes):
            is_met = peaks_bytes[1] - peaks_bytes[0] <= most_bytes
            verdicts.append(verdict(f"≤ {_size(most_bytes)} more", is_met))
    return [
        *(_duration(statistics.median(each)) for each in units_s),
        f"{ratio:.4f}",
        f"{min(spread):.4f} to {max(spread):.4f}",
        f"{all_time:.3f}",
        "; ".join(verdicts),
        *map(_size, peaks_bytes),
    ]


def time_rows(workload: Workload, teams: list[Outcomes]) -> Iterator[str]:
    first, *others = teams[0]
    for variant in others:
        timed = [team for team in teams if team[first]["runs"] and team[variant]["runs"]]
        sides = ([team[each] for team in timed] for each in (first, variant))
        cells = _time_cells(workload, variant, *sides) if timed else [""] * 8
        has_failed = any(team[each]["error"] for team in teams for each in (first, variant))
        yield _row(workload.title, variant + " (**a process failed**)" * has_failed, *cells)


def _memory(teams: list[Outcomes]) -> tuple[int, int, dict[str, int]] | None:
    """Peak live, the context, and each variant's peak held. ebbtide has no say in any of them."""
    whole = [t for t in teams if all(t.get(each, {}).get("last_bytes") for each in _COMPARED)]
    if not whole:
        return None
    stock = whole[0][STOCK]
    context_bytes = stock["last_bytes"] - stock["reserved_bytes"]
    held = {each: max(t[each]["peak_bytes"] for t in whole) - context_bytes for each in _COMPARED}
    return stock["peak_live_bytes"], context_bytes, held


def _memory_rows(workloads: dict[str, list[Outcomes]]) -> Iterator[str]:
    shares: dict[str, list[float]] = {variant: [] for variant in _COMPARED}
    for name, teams in workloads.items():
        if not (memory := _memory(teams)):
            yield _row(WORKLOADS[name].title, "**not measured**", *[""] * 6)
            continue
        live_bytes, context_bytes, held_bytes = memory
        for variant in _COMPARED:
            shares[variant].append(live_bytes / held_bytes[variant])
        ratio = held_bytes[RUN] / held_bytes[EXPANDABLE]
        yield _row(
            WORKLOADS[name].title,
            *map(_size, (live_bytes, context_bytes)),
            *(f"{shares[variant][-1]:.3f}" for variant in _COMPARED),
            f"{ratio:.3f}",
            verdict(f"≤ {MOST_HELD_RATIO}", ratio <= MOST_HELD_RATIO),
        )
    if shares[RUN]:
        means = {variant: statistics.geometric_mean(each) for variant, each in shares.items()}
        target = verdict(f"≥ {LEAST_LIVE_SHARE}", means[RUN] >= LEAST_LIVE_SHARE)
        yield _row(
            "geometric mean", "", "", *(f"{each:.3f}" for each in means.values()), "", target
        )
        yield _row("worst", "", "", *(f"{min(each):.3f}" for each in shares.values()), "", "")


def markdown(results: dict[str, Any]) -> str:
    machine, workloads = results["machine"], results["teams"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    where = f"{', '.join(machine['cards'])}, driver {machine['driver']}, {machine['cores']} cores"
    lines = [f"{where}. {versions}.", "", _TIME_HEADER]
    lines += (row for name, teams in workloads.items() for row in time_rows(WORKLOADS[name], teams))
    if varying := {name: teams for name, teams in workloads.items() if WORKLOADS[name].varies}:
        lines += ["", _MEMORY_HEADER, *_memory_rows(varying)]
    return "\n".join([*lines, ""])
