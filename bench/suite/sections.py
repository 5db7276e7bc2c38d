"""Which processes each section runs. A section gives one allocator's records, by row."""

from collections.abc import Callable
from pathlib import Path

from .harness import Harness, Outcome, Record
from .traces import CALL

Rows = dict[str, Record]
Traces = dict[str, Path]

TIMEOUT_S = 20
CAP_TIMEOUT_S = 15
SKIPPED = "skipped after a time-out"


def _failure(outcome: Outcome) -> Record:
    return {"error": outcome.error or "no result"}


def _each_trace(
    harness: Harness, traces: Traces, parts: list[str], timeout_s: Callable[[Path], float]
) -> Rows:
    rows: Rows = {}
    for name, path in traces.items():
        rows[name] = {}
        for part in parts:
            outcome = harness.run(part, [path], timeout_s(path))
            rows[name] |= outcome.records[0] if outcome.records else _failure(outcome)
            # An allocator that hangs would otherwise cost a whole time-out on every trace.
            if outcome.killed:
                return {name: rows.get(name, {"error": SKIPPED}) for name in traces}
    return rows


def _one_process(harness: Harness, section: str, names: list[str]) -> Rows:
    outcome = harness.run(section, [], TIMEOUT_S)
    reported = dict(zip(names, outcome.records, strict=False))
    return {name: reported.get(name, _failure(outcome)) for name in names}


def replay(harness: Harness, traces: Traces) -> Rows:
    return _each_trace(harness, traces, ["replay", "held"], lambda _: TIMEOUT_S)


def paced(harness: Harness, traces: Traces) -> Rows:
    def timeout_s(path: Path) -> float:
        last_us: int = CALL.unpack(path.read_bytes()[-CALL.size :])[0]
        return last_us / 1e6 + TIMEOUT_S

    return _each_trace(harness, traces, ["paced"], timeout_s)


def cap(harness: Harness, traces: Traces) -> Rows:
    """One process takes all the traces, and another takes over after one that fails."""
    rows: Rows = {}
    while left := [name for name in traces if name not in rows]:
        outcome = harness.run("cap", [traces[name] for name in left], CAP_TIMEOUT_S * len(left))
        rows.update(zip(left, [*outcome.records, _failure(outcome)], strict=False))
        if outcome.killed:
            break
    return {name: rows.get(name, {"error": SKIPPED}) for name in traces}


SECTIONS: dict[str, Callable[[Harness, Traces], Rows]] = {
    "tiny": lambda harness, _: _one_process(harness, "tiny", ["1 KiB"]),
    "replay": replay,
    "blocking": lambda harness, _: _one_process(harness, "blocking", ["1 s kernel"]),
    "scaling": lambda harness, _: _one_process(harness, "scaling", ["thousand", "million"]),
    "threads": lambda harness, _: _one_process(harness, "threads", ["1 thread", "8 threads"]),
    "cap": cap,
    "paced": paced,
}
