"""The results as Markdown."""

import statistics
from typing import Any

from suite.tables import verdict

from .catalogue import STOCK, WORKLOADS
from .nvml import SAMPLE_S

METHOD = (
    "A team has one process for each variant, all on the same cores, which are kept from idling."
    " A run is cut into slices of under 0.2 s,"
    " such as one training step or one token, and the variants take turns slice by slice in a"
    " shuffled order, so that a host's changes of pace fall on all alike. The first round is not"
    " timed: the times are those of a program in its stride. Times are medians over the runs, for"
    " one step, token or allocation. The ratio is the median of the ratios of single slices."
    " Beside it are its spread, and the ratio of all the time taken, which would show a cost"
    " that falls on few slices. The run of long steps is one slice: a long step, and the first"
    " micro-batch and update of the next, after a warm-up step and before a trim. Peak held is"
    f" NVML's figure for the process, context included, read every {SAMPLE_S * 1000:.0f} ms during"
    " the timed runs. Workloads with a control have several teams, and their spread is the range of"
    " the teams' medians. The others' is the 95% interval of one team's median."
    " In every variant JAX uses cuBLAS, with no preallocation or autotuning."
)
_HEADER = (
    "| workload | `--pool` | stock | ebbtide | ebbtide ÷ stock | spread | all time | target "
    "| peak held, stock | peak held, ebbtide |\n|-|-|-:|-:|-:|-:|-:|-|-:|-:|"
)

Runs = list[dict[str, Any]]


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.2f} {unit}"


def _peak(runs: Runs) -> str:
    peak_bytes = max(run["peak_bytes"] for run in runs)
    return f"{peak_bytes >> 20} MiB" if peak_bytes else "unknown"


def _cells(target: float | None, stock: Runs, managed: Runs) -> list[str]:
    stock_s, managed_s = ([run["unit_s"] for run in runs] for runs in (stock, managed))
    medians = statistics.median(stock_s), statistics.median(managed_s)
    teams: dict[int, list[float]] = {}
    for run, twin in zip(managed, stock, strict=True):
        pairs = zip(run["slices_s"], twin["slices_s"], strict=True)
        teams.setdefault(run["team"], []).extend(ours / theirs for ours, theirs in pairs)
    samples = sorted(ratio for team in teams.values() for ratio in team)
    ratio = statistics.median(samples)
    # The ranks between which the true median lies, 19 times in 20, were the slices independent.
    rank = max(int(len(samples) / 2 - 0.98 * len(samples) ** 0.5), 0)
    spread = (
        [statistics.median(team) for team in teams.values()]
        if len(teams) > 1
        else [samples[rank], samples[-1 - rank]]
    )
    return [
        *map(_duration, medians),
        f"{ratio:.3f}",
        f"{min(spread):.3f} to {max(spread):.3f}",
        f"{sum(managed_s) / sum(stock_s):.3f}",
        "" if target is None else verdict(f"≤ {target:.3g}", ratio <= target),
        _peak(stock),
        _peak(managed),
    ]


def markdown(results: dict[str, Any]) -> str:
    rows = []
    for name, variants in results["workloads"].items():
        workload = WORKLOADS[name]
        for pool in (variant for variant in variants if variant != STOCK):
            if failed := [variant for variant in variants if variants[variant]["error"]]:
                cells = [f"**failed**: {', '.join(failed)}", *[""] * 7]
            else:
                stock, managed = variants[STOCK]["runs"], variants[pool]["runs"]
                cells = _cells(workload.target_of(pool), stock, managed)
            rows.append(f"| {' | '.join([workload.title, pool, *cells])} |")
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    where = f"{', '.join(machine['cards'])}, driver {machine['driver']}, {machine['cores']} cores"
    return "\n".join([results["method"], "", f"{where}. {versions}.", "", _HEADER, *rows, ""])
