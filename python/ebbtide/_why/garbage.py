"""Finds arrays that only a cycle keeps, without following every name in the process first.

It follows referrers up from the arrays, until every reference to an object comes from another one
that was found. That is the collector's own test, so whatever passes it is garbage. Each level takes
one native pass over the heap, which is much cheaper than walking it.
"""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ebbtide._native import HeapScan
from ebbtide._why import arrays, frames, heap_scan
from ebbtide._why.arrays import Extent
from ebbtide._why.autograd import Graphs
from ebbtide._why.budget import Budget, Pace
from ebbtide._why.objects import is_a
from ebbtide._why.walk import Ids, Node, Walk

_MOST_HELD = 50_000
_NESTED_TUPLES = 3

_Edges = Mapping[int, list[int]]


def _referrers(targets: list[int], budget: Budget) -> tuple[list[Any], set[int]]:
    """What refers to them, directly or through tuples, and the ids of those tuples."""
    found: list[Any] = []
    tuples: set[int] = set()
    for _ in range(_NESTED_TUPLES + 1):
        scan = HeapScan(targets=targets)
        found += (each for each in heap_scan.within(budget, scan) if each is not found)
        if not (targets := scan.passed):
            break
        tuples.update(targets)
    return found, tuples


def _closure(starts: Iterable[int], edges: _Edges, pace: Pace) -> dict[int, None]:
    """Nearest first."""
    reached = dict.fromkeys(starts)
    order = list(reached)
    for each in pace.over(order):
        for other in edges.get(each, ()):
            if other not in reached:
                reached[other] = None
                order.append(other)
    return reached


class _Ancestry:
    """It compares reference counts, so only `held` may refer to the objects. The rest uses ids."""

    def __init__(self, named: Ids, pace: Pace) -> None:
        self.held: dict[int, Any] = {}
        self.parents: _Edges = {}
        self.children: dict[int, list[int]] = {}
        # Where climbs have ended, at objects that a name leads to.
        self.named_referrers: set[int] = set()
        self._named, self._pace = named, pace
        self._climbed: set[int] = set()

    def climb(self, identities: list[int], budget: Budget) -> None:
        self._climbed.update(identities)
        found, tuples = _referrers(identities, budget)
        for each in self._pace.over(found[:_MOST_HELD]):
            if id(each) in self._named:
                self.named_referrers.add(id(each))
            elif each is not self.held:
                self.held[id(each)] = each
        self._link(tuples)

    def descend(self, starts: list[Any], budget: Budget) -> None:
        """Holds them and what they contain. To climb from each weight of a model takes too long."""
        for each in starts:
            if len(self.held) >= _MOST_HELD or budget.left_s() <= 0:
                break
            if id(each) not in self._named and id(each) not in self.held:
                self.held[id(each)] = each
                starts += [
                    child
                    for child in filter(gc.is_tracked, gc.get_referents(each))
                    if not is_a(child, type, FunctionType, ModuleType, FrameType)
                ]
        starts.clear()
        self._link(set())

    def _link(self, tuples: set[int]) -> None:
        wanted, order = tuples | self.held.keys(), list(self.held)
        parents = self.parents = defaultdict(list)
        for parent in self._pace.over(order):
            referents = gc.get_referents(self.held[parent])
            children = self.children[parent] = []
            for child in compress(referents, map(wanted.__contains__, map(id, referents))):
                children.append(id(child))
                parents[id(child)].append(parent)
                if id(child) not in self.held:
                    self.held[id(child)] = child
                    order.append(id(child))

    def unexplained(self) -> set[int]:
        """Those that something else refers to as well."""
        (ours,) = map(sys.getrefcount, {0: object()}.values())
        counts = zip(self.held, list(map(sys.getrefcount, self.held.values())), strict=True)
        return {each for each, count in counts if count != ours + len(self.parents.get(each, ()))}

    def next_up(self, owners: Iterable[int]) -> list[int]:
        """Where to go on climbing, for the owners that may yet turn out to be garbage."""
        unexplained = self.unexplained()
        alive = _closure(unexplained & self._climbed, self.children, self._pace)
        above = _closure((each for each in owners if each not in alive), self.parents, self._pace)
        return [each for each in above if each in unexplained]


class _Outside(set[int]):
    """As a walk's `seen`, it confines the walk to its own members."""

    def __contains__(self, identity: object) -> bool:
        return not super().__contains__(identity)

    def add(self, identity: int) -> None:
        self.discard(identity)


def _owners(
    ancestry: _Ancestry, is_open: Callable[[Extent], bool], budget: Budget
) -> dict[int, list[Extent]]:
    """The arrays whose memory has no holder yet, by id and largest first."""
    readers, graphs = arrays.readers(), Graphs()
    models = set(map(id, arrays.with_subclasses(arrays.torch_owners())))
    owners: dict[int, list[Extent]] = {}
    found: dict[int, Any] = {}
    starts, gradients = [], set()
    for each in heap_scan.within(budget, HeapScan(kinds=[*readers, *models])):
        if len(owners) == _MOST_HELD:
            break
        if (reader := readers.get(id(type(each)))) is None:
            starts.append(each)
            continue
        extents = arrays.extents(reader, each)
        if reader is arrays.torch_tensor and (gradient := graphs.links(each)[0]) is not None:
            gradients.add(id(gradient))
            extents += arrays.extents(reader, gradient)
        if extents := list(filter(is_open, extents)):
            found[id(each)], owners[id(each)] = each, extents
    # PyTorch keeps a gradient's object and a storage's for their tensor, so they are no owners.
    tensors = (key for key in owners if not arrays.is_a_storage(found[key]))
    in_tensors = {extent.address for key in tensors for extent in owners[key]}
    for key, each in found.items():
        if key in gradients or (arrays.is_a_storage(each) and owners[key][0].address in in_tensors):
            del owners[key]
    ancestry.descend(starts, budget)
    ancestry.held.update((key, found[key]) for key in owners)
    return dict(sorted(owners.items(), key=lambda owner: -owner[1][0].size_bytes))


def follow(
    named: Ids,
    is_open: Callable[[Extent], bool],
    found: Callable[[Extent, Node], None],
    met_owner: Callable[[Node], None],
    budget: Budget,
) -> set[int]:
    """`named` has the ids of objects that a name leads to. Returns those that lead to the arrays.

    Later stages handle unclear cases.
    """
    ancestry, climbing = _Ancestry(named, budget.pace), budget.part(0.8)
    owners = _owners(ancestry, is_open, climbing)
    while climbing.left_s() > 0 and len(ancestry.held) < 2 * _MOST_HELD:
        if not (frontier := ancestry.next_up(owners)):
            break
        ancestry.climb(frontier, climbing)

    alive = _closure(ancestry.unexplained(), ancestry.children, budget.pace)
    # An array that another thread has dropped meanwhile has no referrer, and is in no cycle.
    dead = {key: each for key, each in ancestry.held.items() if key not in alive}
    referrers = {key: dead[ancestry.parents[key][0]] for key in dead if key in ancestry.parents}
    # Memory that a live array shares would outlast the cycle.
    freed = {extent.address for key in owners.keys() & dead for extent in owners[key]}
    freed -= {extent.address for key in owners.keys() - dead for extent in owners[key]}

    walk = Walk(
        lambda extent, node: found(extent, node) if extent.address in freed else None, met_owner
    )
    walk.seen = _Outside([*dead, *map(id, filter(None, map(frames.suspended_in, dead.values())))])
    walk.follow([heap_scan.cycles(budget.pace.over(dead.values()), referrers, set())], budget)
    return ancestry.named_referrers
