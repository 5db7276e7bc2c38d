"""Fills in what keeps each line of an account alive."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ebbtide import _native
from ebbtide._why import arrays, collector, garbage, heap_scan, paths, wording
from ebbtide._why.arrays import Extent
from ebbtide._why.budget import Budget, Pace
from ebbtide._why.lines import Line, Lines, rounded
from ebbtide._why.roles import Census
from ebbtide._why.roots import Roots
from ebbtide._why.walk import Node, Queue, Walk
from ebbtide._why.wording import Hold

# The search's limit, in its thread's processor time.
WORK_S = 4.0
# Each stage may take this share of what is left of it.
_PROGRAM_SHARE = 0.5
_SCAN_SHARE = 0.1
_GARBAGE_SHARE = 0.5
_LIBRARY_SHARE = 0.85
# A busy program always has some memory in flight, which is gone before its holder is found.
_NOTABLE_SHARE = 0.02
_MOST_FOR_A_BLOCK = 3
_MOST_FOR_A_LINE = 10
# A second root of these kinds is nearly always another way into the same structure.
_NOT_THE_PROGRAMS = ("library", "native", "cycle")

GAVE_UP = "The search for holders ran out of time in a large heap, so some may be missing."
INTERRUPTED = "A request for room ended the search for holders, so some may be missing."
IN_BACKWARD = "A backward pass was running, so gradients and autograd graphs were not searched."


@dataclass(slots=True)
class _Reach:
    """All the paths of one hold, to one allocation or to many."""

    node: Node
    shown_bytes: int
    arrays: int = 1

    def add(self, node: Node, shown_bytes: int) -> None:
        self.node = paths.common(self.node, node)
        self.shown_bytes += shown_bytes
        self.arrays += 1


@dataclass(slots=True)
class _Group:
    """What the same holds keep of one line."""

    reaches: list[_Reach] = field(default_factory=list)
    kept_bytes: int = 0


_Holds = dict[Hold, _Reach]


class _Findings:
    def __init__(self, account: dict[str, Any]) -> None:
        self.lines, self.census = Lines(account), Census()
        self._met: dict[int, tuple[Extent, _Holds]] = {}
        self._flushed: set[int] = set()

    def is_open(self, extent: Extent) -> bool:
        is_new = extent.size_bytes > 0 and extent.address not in self._flushed
        return is_new and self.lines.is_open(extent)

    def found(self, extent: Extent, node: Node) -> None:
        self.census.found(extent, node)
        if not extent.size_bytes or extent.address in self._flushed:
            return
        _, holds = self._met.setdefault(extent.address, (extent, {}))
        hold, node = wording.classify(node)
        if reach := holds.get(hold):
            reach.shown_bytes += extent.shown_bytes
        elif len(holds) < 4 * _MOST_FOR_A_BLOCK:
            holds[hold] = _Reach(node, extent.shown_bytes)

    def flush(self, budget: Budget) -> bool:
        """Writes the holders found so far into the account, and drops all references to objects."""
        met, self._met = sorted(self._met.values(), key=lambda each: -each[0].size_bytes), {}
        groups: dict[Line, dict[tuple[Hold, ...], _Group]] = defaultdict(dict)
        unlisted = []
        for extent, holds in met:
            budget.pace.give_way()
            self._flushed.add(extent.address)
            if claim := self.lines.claim(extent):
                _add(groups[claim[0]], _chosen(extent, holds), claim[1])
            else:
                unlisted.append((extent, holds))
        finished = True
        for number, (extent, holds) in enumerate(unlisted):
            if number % 256 == 255 and budget.left_to_write_s() <= 0:
                finished = False
                break
            holds, lines = _chosen(extent, holds), self.lines.candidates(extent)
            if len(lines) > 1:
                lines = [line for line in lines if tuple(holds) in groups[line]]
            # If several lines are possible, name no holder, since it could be wrong.
            if len(lines) == 1:
                _add(groups[lines[0]], holds, lines[0].take(rounded(extent.size_bytes)))
        for line in self.lines.all:
            finished &= _write(line, groups[line], budget)
        return finished


def _chosen(extent: Extent, holds: _Holds) -> _Holds:
    """The most informative holder, and any others that would keep the memory without it."""
    marked = {
        hold._replace(way="view")
        if not hold.way and 2 * rounded(reach.shown_bytes) <= extent.size_bytes
        else hold: reach
        for hold, reach in holds.items()
    }
    first, *others = sorted(marked, key=lambda hold: {"view": 1, "autograd": 2}.get(hold.way, 0))
    roots, chosen = {first.root}, [first]
    for hold in others:
        # A callee's argument and an autograd graph are dropped along with the first holder.
        is_transient = hold.way == "autograd" or (hold.root.kind == "local" and not hold.through)
        if not is_transient and hold.root not in roots and hold.root.kind not in _NOT_THE_PROGRAMS:
            roots.add(hold.root)
            chosen.append(hold)
    return {hold: marked[hold] for hold in chosen[:_MOST_FOR_A_BLOCK]}


def _add(groups: dict[tuple[Hold, ...], _Group], holds: _Holds, kept_bytes: int) -> None:
    if not kept_bytes:
        return
    if group := groups.get(tuple(holds)):
        for reach, more in zip(group.reaches, holds.values(), strict=True):
            reach.add(more.node, more.shown_bytes)
    else:
        group = groups[tuple(holds)] = _Group(list(holds.values()))
    group.kept_bytes += kept_bytes


def _write(line: Line, groups: dict[tuple[Hold, ...], _Group], budget: Budget) -> bool:
    kept_by = line.entry["kept_by"]
    largest = sorted(groups.items(), key=lambda item: -item[1].kept_bytes)[:_MOST_FOR_A_LINE]
    for holds, group in largest:
        # Formatting a path searches each container on it.
        if budget.left_to_write_s() <= 0:
            return False
        words = wording.together(
            [
                wording.describe(hold, reach.node, reach.arrays, reach.shown_bytes)
                for hold, reach in zip(holds, group.reaches, strict=True)
            ]
        )
        kept_by.append(words._asdict() | {"kept_bytes": group.kept_bytes})
        kept_by.sort(key=lambda holder: -holder["kept_bytes"])
    return True


def fill_in(account: dict[str, Any], wall_s: float, failing: BaseException | None = None) -> Census:
    """It takes `wall_s` at most. `failing` is the exception that is being reported, if any."""
    findings = _Findings(account)
    if findings.lines.all:
        with searching(wall_s) as budget:
            account["notes"] += _search(findings, budget, failing)
        for card in account["cards"]:
            card["roles"] = findings.census.roles(card)
    return findings.census


@contextmanager
def searching(wall_s: float) -> Iterator[Budget]:
    try:
        _native.note_search(True)
        with collector.paused(), arrays.without_overrides():
            yield Budget(WORK_S, wall_s, Pace())
    finally:
        _native.note_search(False)


def _search(findings: _Findings, budget: Budget, failing: BaseException | None) -> list[str]:
    roots, walk = Roots(failing, budget.pace), Walk(findings.found, findings.census.meet)
    walk.exclude(roots.excluded)
    finished = written = True

    def flush() -> None:
        nonlocal written
        findings.census.flush(walk.graphs, budget)
        written &= findings.flush(budget)

    def follow(groups: list[Queue], share: float) -> None:
        nonlocal finished
        finished &= walk.follow(groups, budget.part(share))
        flush()

    def lacks_holders() -> bool:
        return findings.lines.open_share() > _NOTABLE_SHARE * budget.pace.has_met_busy_threads

    def is_worth_going_on() -> bool:
        return lacks_holders() and heap_scan.may_find_more(
            walk, findings.is_open, budget.part(_SCAN_SHARE)
        )

    follow(roots.of_the_program(), _PROGRAM_SHARE)
    if going_on := is_worth_going_on():
        referrers = garbage.follow(
            walk.seen,
            findings.is_open,
            findings.found,
            findings.census.meet,
            budget.part(_GARBAGE_SHARE),
        )
        flush()
        # The climb has shown which modules are likely, and those are few among thousands.
        if going_on := is_worth_going_on():
            follow(roots.of_libraries(among=referrers), _LIBRARY_SHARE)
    if going_on := going_on and is_worth_going_on():
        follow(roots.of_libraries(), _LIBRARY_SHARE)
    if going_on := going_on and is_worth_going_on():
        follow([walk.library_code], _LIBRARY_SHARE)
    if going_on and finished and is_worth_going_on():
        finished = heap_scan.follow_orphans(walk, budget.part(_LIBRARY_SHARE))
        flush()
    is_cut_short = not written or (not finished and lacks_holders())
    return [
        *[INTERRUPTED if budget.pace.is_interrupted else GAVE_UP] * is_cut_short,
        *[IN_BACKWARD] * walk.graphs.met_backward,
    ]
