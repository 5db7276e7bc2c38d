"""Searches the collector's list of objects, which is much cheaper than a walk.

Another thread may be filling a tuple, and fails if it then finds a second reference to it. So the
list is always fetched, filtered and dropped in one native call, during which no other thread runs.
That is a stall in a large heap: a search asks `Pace.may_scan_heap` first.
"""

import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, filterfalse, islice, repeat, starmap
from operator import contains, is_not, not_
from typing import Any

from ebbtide._why import arrays, collector, frames
from ebbtide._why.arrays import Extent
from ebbtide._why.budget import Budget
from ebbtide._why.objects import module_name, type_name
from ebbtide._why.walk import Queue, Root, Walk, begin

# Filtering the collector's list cannot be interrupted. This many take about half a second.
_MOST_OBJECTS = 4_000_000


def tracked_arrays(readers: Container[int]) -> list[Any]:
    heap: list[Any] = []
    fetch = map(heap.extend, starmap(gc.get_objects, [()]))
    is_array = map(readers.__contains__, map(id, map(type, heap)))
    selected = compress(islice(heap, _MOST_OBJECTS), is_array)
    return list(chain(filter(None, fetch), selected, filter(None, starmap(heap.clear, [()]))))


@collector.paused()
def has_instance(kind: type) -> bool:
    """False only if it is certain that there is none. The collector need not track it."""
    if not _lists_every_array() or tracked_arrays({id(kind)}):
        return True
    stacks = map(frames.stack, sys._current_frames().values())
    found = [value for stack in stacks for frame in stack for _, value in frames.variables(frame)]
    referents = chain.from_iterable(
        map(gc.get_referents, chain.from_iterable(starmap(gc.get_objects, [()])))
    )
    found += list(filterfalse(gc.is_tracked, referents))
    while found:
        if any(issubclass(each, kind) for each in set(map(type, found))):
            return True
        # A dict or a tuple is not tracked while nothing in it is.
        found = gc.get_referents(*filterfalse(gc.is_tracked, found))
    return False


def _lists_every_array() -> bool:
    """All four frameworks' arrays are tracked, but the list leaves out what is frozen."""
    heap: list[Any] = []
    fetch = map(heap.extend, starmap(gc.get_objects, [()]))
    ids: Any = map(id, heap)
    # Any freeze includes `os`. `get_freeze_count` will not do: in Python 3.12 it is never 0.
    has_os = map(contains, [ids], [id(os)])
    steps: Iterator[Any] = chain(fetch, map(len, [heap]), has_os, starmap(heap.clear, [()]))
    _, objects, is_unfrozen, _ = list(steps)
    return bool(is_unfrozen and objects <= _MOST_OBJECTS)


def may_find_more(walk: Walk, is_open: Callable[[Extent], bool], budget: Budget) -> bool:
    """False only if it is certain that no array leads to memory which still has no holder.

    Most programs have some memory that only C++ refers to. Looking for its holder would walk
    everything that their libraries have imported, and find nothing.
    """
    if not _lists_every_array():
        return True
    readers = arrays.readers()
    for array in tracked_arrays(readers):
        reader = readers[id(type(array))]
        if budget.left_s() <= 0 or any(map(is_open, arrays.extents(reader, array))):
            return True
        if reader is arrays.torch_tensor and id(array) not in walk.seen:
            with suppress(Exception):
                if any(link is not None for link in walk.graphs.links(array)):
                    return True
    return False


def _unseen(seen: set[int]) -> list[Any]:
    """The tracked objects that are not in `seen`, but for tuples."""
    heap: list[Any] = []
    found: list[Any] = []
    seen |= {id(heap), id(found)}
    fetch = map(heap.extend, starmap(gc.get_objects, [()]))
    new = map(not_, map(seen.__contains__, map(id, heap)))
    no_tuple = map(is_not, map(type, heap), repeat(tuple))
    selected = compress(islice(heap, _MOST_OBJECTS), map(bool.__and__, new, no_tuple))
    drop = starmap(heap.clear, [()])
    found += chain(filter(None, fetch), selected, filter(None, drop))
    return found


def follow_orphans(walk: Walk, budget: Budget) -> bool:
    """Follows what no name leads to: garbage in a cycle, or what only native code refers to.

    Call it only after all named roots have been followed. Returns whether it finished.
    """
    # One object that refers to each, by id.
    referrers: dict[int, Any] = {}
    # The search must not find itself.
    walk.seen |= {id(referrers), *map(id, frames.stack(sys._getframe()))}
    objects = _unseen(walk.seen)
    known = set(map(id, objects))
    for number, each in enumerate(objects):
        if number % 256 == 0 and budget.left_s() <= 0:
            return False
        for child in gc.get_referents(each):
            if id(child) not in walk.seen and type(child) is not str and walk.matters(child):
                referrers.setdefault(id(child), each)
                if id(child) not in known:
                    known.add(id(child))
                    objects.append(child)

    sources: Queue = deque()
    # PyTorch keeps these for their owners: a tensor's storage, and a parameter's gradient.
    lone_arrays: Queue = deque()
    readers = arrays.readers()
    for each in objects:
        if id(each) not in referrers:
            queue = lone_arrays if id(type(each)) in readers else sources
            queue.append(begin(Root("native", type_name(type(each))), each))
    if not walk.follow([sources, walk.library_code], budget):
        return False
    # What is left is reachable only from a cycle.
    return walk.follow([cycles(objects, referrers, known & walk.seen)], budget) and walk.follow(
        [lone_arrays], budget
    )


def cycles(objects: Iterable[Any], referrers: dict[int, Any], climbed: set[int]) -> Queue:
    """A root in each cycle that they are reachable from."""
    roots: Queue = deque()
    for each in objects:
        if cycle := _cycle_above(each, referrers, climbed):
            named = min(cycle, key=lambda member: module_name(type(member)) == "builtins")
            roots.append(begin(Root("cycle", type_name(type(named))), named))
    return roots


def _cycle_above(start: Any, referrers: dict[int, Any], climbed: set[int]) -> list[Any]:
    """The cycle that its referrers lead to, or nothing if an earlier climb has been there."""
    path: list[Any] = []
    while id(start) not in climbed and id(start) in referrers:
        climbed.add(id(start))
        path.append(start)
        start = referrers[id(start)]
    return next((path[index:] for index, each in enumerate(path) if each is start), [])
