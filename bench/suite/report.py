"""Turns the results into Markdown, each figure beside its target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from .harness import Record
from .tables import Figures, Judge, Row, against_peers, at_least, at_most, row, table, verdict

MIB = 1 << 20
LEGEND = (
    "Columns: `ebbtide` is its C ABI; `hooked` is cudaMallocAsync under `ebbtide run`; `torch` and "
    "`expandable` are PyTorch's allocator; `async` is cudaMallocAsync; `rmm` is RMM's pool."
)

Measure = Callable[[Record], float]


@dataclass(frozen=True)
class Section:
    """One section's records, by allocator and then by row."""

    records: dict[str, dict[str, Record]]

    @property
    def names(self) -> list[str]:
        return list(self.records)

    @property
    def labels(self) -> list[str]:
        return list(next(iter(self.records.values())))

    def figures(self, label: str, measure: Measure) -> Figures:
        """Leaves out an allocator whose failure left it without this figure."""
        figures = {}
        for name, rows in self.records.items():
            try:
                figures[name] = measure(rows[label])
            except (KeyError, ZeroDivisionError):
                continue
        return figures

    def rows(self, measure: Measure, style: str, judge: Judge | None = None) -> list[Row]:
        return [row(label, self.figures(label, measure), style, judge) for label in self.labels]

    def means(self, measure: Measure) -> Figures:
        """Geometric means, for the allocators that have a figure in every row."""
        rows = [self.figures(label, measure) for label in self.labels]
        complete = [name for name in self.names if all(each.get(name, 0) > 0 for each in rows)]
        return {name: geometric_mean(each[name] for each in rows) for name in complete}


def _field(key: str, unit: float = 1) -> Measure:
    return lambda record: record[key] / unit


def _efficiency(key: str) -> Measure:
    return lambda record: record["peak_live_bytes"] / record[key]


def _paired(firsts: list[Row], seconds: list[Row]) -> list[Row]:
    """Puts two figures in each cell. The verdict is on the first."""
    return [
        Row(
            first.label,
            {name: f"{cell} ({second.cells.get(name)})" for name, cell in first.cells.items()},
            first.verdict,
        )
        for first, second in zip(firsts, seconds, strict=True)
    ]


def _replay(section: Section) -> Iterator[str]:
    names = section.names
    for source, key in (("own", "peak_held_bytes"), ("the driver's", "driver_peak_held_bytes")):
        rows = section.rows(_efficiency(key), ".3f", at_least(0.95))
        rows.append(row("geometric mean", section.means(_efficiency(key)), ".3f", at_least(0.97)))
        yield table(f"Peak live ÷ peak held, by {source} figure.", names, rows)

    overheads = [
        overhead
        for label in section.labels
        for overhead in section.figures(label, _field("timer_overhead_ns")).values()
    ] or [0]
    yield table(
        f"Median warm call, ns, less the timer's own {min(overheads):.0f} to {max(overheads):.0f}.",
        names,
        section.rows(_field("median_ns"), ".0f", against_peers(min, 1 / 3)),
    )
    details = {
        "median allocate": "alloc_median_ns",
        "median free": "free_median_ns",
        "mean": "mean_ns",
        "99th percentile": "p99_ns",
    }
    yield table(
        "Warm calls, ns: geometric means over the traces.",
        names,
        [
            row(label, section.means(_field(key)), ".0f", against_peers(min))
            for label, key in details.items()
        ],
    )
    for title, key in (("The first pass, from cold", "cold_ms"), ("A warm pass", "warm_ms")):
        yield table(f"{title}, ms.", names, section.rows(_field(key), ".1f", against_peers(min)))


def _paced(section: Section) -> Iterator[str]:
    rows = _paired(
        section.rows(lambda r: 100 * r["inside_ms"] / r["duration_ms"], ".2f", at_most(2)),
        section.rows(_efficiency("peak_held_bytes"), ".3f"),
    )
    title = "Time inside calls, % of the trace's duration (and peak live ÷ peak held)."
    yield table(title, section.names, rows)


def _cap(section: Section) -> Iterator[str]:
    efficiency = _efficiency("cap_bytes")
    rows = _paired(
        section.rows(_field("cap_bytes", MIB), ".0f", against_peers(min)),
        section.rows(efficiency, ".3f"),
    )
    rows.append(row("geometric mean", section.means(efficiency), ".3f", against_peers(max)))
    yield table("Smallest cap, MiB, to 0.5% (and peak live ÷ cap).", section.names, rows)


def _blocking(section: Section) -> Iterator[str]:
    (label,) = section.labels

    def answers(key: str) -> dict[str, str]:
        figures = section.figures(label, _field(key))
        return {name: "yes" if figure else "no" for name, figure in figures.items()}

    running = answers("kernel_running")
    target = verdict("yes", running["ebbtide"] == "yes") if "ebbtide" in running else ""
    longest = section.figures(label, _field("longest_call_ms"))
    rows = [
        row("longest call, ms", longest, ".2f", against_peers(min)),
        row("growth, MiB", section.figures(label, _field("grown_bytes", MIB)), ".0f"),
        Row("kernel still running", running, target),
        Row("own stream made to wait", answers("stream_waited")),
    ]
    yield table("Calls beside a 1 s kernel on another stream.", section.names, rows)


def _scaling(section: Section) -> Iterator[str]:
    rows = []
    for form, key in (("working set", "working_set_ns"), ("any block", "any_block_ns")):
        few, many = (section.figures(label, _field(key)) for label in section.labels)
        rows += [
            row(f"{form}, 1,000 live", few, ".0f"),
            row(f"{form}, 1,000,000 live", many, ".0f", against_peers(min)),
            row("ratio", {name: many[name] / few[name] for name in many}, ".2f", at_most(2)),
        ]
    for name, records in section.records.items():
        if "timed out" in records["million"].get("error", ""):
            for each in rows:
                each.cells.setdefault(name, "timed out")
    yield table("A call among many live blocks, ns.", section.names, rows)


def _threads(section: Section) -> Iterator[str]:
    rows = [
        row(label, section.figures(label, _field("calls_per_second", 1e6)), ".2f", judge)
        for label, judge in zip(
            section.labels, (against_peers(max), against_peers(max, 1)), strict=True
        )
    ]
    yield table("Millions of calls a second, all threads together.", section.names, rows)


def _tiny(section: Section) -> Iterator[str]:
    (label,) = section.labels
    rows = [
        row(source, section.figures(label, _field(key, MIB)), ".4g", at_most(4))
        for source, key in (("own figure", "held_bytes"), ("driver's", "driver_held_bytes"))
    ]
    yield table("MiB held after allocating 1 KiB.", section.names, rows)


TABLES = {
    "replay": _replay,
    "cap": _cap,
    "paced": _paced,
    "blocking": _blocking,
    "scaling": _scaling,
    "threads": _threads,
    "tiny": _tiny,
}


def failures(results: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each allocator that lacks a result, with the place and the reason."""
    yield from results["unavailable"].items()
    for title, section in results["sections"].items():
        for name, rows in section.items():
            labels: dict[str, list[str]] = {}
            for label, record in rows.items():
                if "error" in record:
                    labels.setdefault(record["error"], []).append(label)
            for error, where in labels.items():
                yield name, f"{title} ({', '.join(where)}): {error}"


def _heading(machine: dict[str, Any]) -> str:
    known = {key: "unknown" if value is None else value for key, value in machine.items()}
    heading = (
        "{card}, driver {driver}, CUDA {cuda}; {cpu}, {cores} cores; {compiler}; "
        "{ebbtide}, PyTorch {torch}, RMM {rmm}."
    ).format(**known)
    return " ".join([heading, *(f"`{key}={text}`" for key, text in machine["settings"].items())])


def markdown(results: dict[str, Any]) -> str:
    parts = [_heading(results["machine"]), LEGEND]
    for title, tables in TABLES.items():
        if records := results["sections"].get(title):
            parts += [f"### {title.capitalize()}", *tables(Section(records))]
    if missing := [f"- {name}: {reason}" for name, reason in failures(results)]:
        parts += ["### Not measured", "\n".join(missing)]
    times = ", ".join(f"{title} {seconds:.0f} s" for title, seconds in results["wall_s"].items())
    return "\n\n".join([*parts, f"Wall time: {times}."]) + "\n"
