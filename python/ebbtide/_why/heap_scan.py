"""Searches the collector's lists of objects, which is much cheaper than a walk."""

import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, filterfalse, starmap
from operator import is_, is_not
from typing import Any

from ebbtide._native import HeapScan, IdSet
from ebbtide._why import arrays, collector, frames
from ebbtide._why.arrays import Extent
from ebbtide._why.budget import Budget
from ebbtide._why.objects import module_name, type_name
from ebbtide._why.walk import Queue, Root, Walk, begin


def within(budget: Budget, scan: HeapScan) -> Iterator[Any]:
    """What the scan finds until the budget is spent."""
    for each in scan:
        if budget.left_s() <= 0:
            return
        if each is not None:
            yield each


@collector.paused()
def instances(kinds: Iterable[int]) -> list[Any]:
    """The tracked objects whose classes have these ids. All four frameworks' arrays are tracked."""
    # One native call: each collection restarts a scan, so beside another thread's none might end.
    return list(filter(partial(is_not, None), HeapScan(kinds=list(kinds))))


@collector.paused()
def has_instance(kind: type) -> bool:
    """False only if it is certain that there is none. The collector need not track it."""
    if _is_frozen() or instances([id(kind)]):
        return True
    stacks = map(frames.stack, sys._current_frames().values())
    found = [value for stack in stacks for frame in stack for _, value in frames.variables(frame)]
    tracked = chain.from_iterable(starmap(gc.get_objects, [()]))
    # Early releases of Python 3.12 list dead objects as its referents. To touch one hangs the next
    # collection. The search for holders leaves out all modules.
    safe = filter(partial(is_not, sys.modules.get("_asyncio")), tracked)
    # One native call, since a thread that is filling a tuple fails if it finds a second reference.
    referents = chain.from_iterable(map(gc.get_referents, safe))
    found += list(filterfalse(gc.is_tracked, referents))
    while found:
        if any(issubclass(each, kind) for each in set(map(type, found))):
            return True
        # A dict or a tuple is not tracked while nothing in it is.
        found = gc.get_referents(*filterfalse(gc.is_tracked, found))
    return False


def _is_frozen() -> bool:
    """Any freeze includes `os`. `get_freeze_count` will not do: in Python 3.12 it is never 0."""
    return not any(map(partial(is_, os), HeapScan()))


def may_find_more(walk: Walk, is_open: Callable[[Extent], bool], budget: Budget) -> bool:
    """False only if it is certain that no array leads to memory which still has no holder.

    Most programs have some memory that only C++ refers to. Looking for its holder would walk
    everything that their libraries have imported, and find nothing.
    """
    readers = arrays.readers()
    for array in within(budget, HeapScan(kinds=list(readers))):
        reader = readers[id(type(array))]
        if any(map(is_open, arrays.extents(reader, array))):
            return True
        if reader is arrays.torch_tensor and id(array) not in walk.seen:
            with suppress(Exception):
                if any(link is not None for link in walk.graphs.links(array)):
                    return True
    return budget.left_s() <= 0


def follow_orphans(walk: Walk, budget: Budget) -> bool:
    """Follows what no name leads to: garbage in a cycle, or what only native code refers to.

    Call it only after all named roots have been followed. Returns whether it finished.
    """
    # One object that refers to each, by id.
    referrers: dict[int, Any] = {}
    objects: list[Any] = []
    # The search must not find itself.
    walk.exclude(map(id, (referrers, objects, *frames.stack(sys._getframe()))))
    known, over = IdSet(), budget.pace.over
    for each in within(budget, HeapScan()):
        if id(each) not in walk.seen and id(each) not in known:
            known.add(id(each))
            objects.append(each)
    for each in objects:
        if budget.left_s() <= 0:
            return False
        for child in over(gc.get_referents(each)):
            if id(child) not in walk.seen and type(child) is not str and walk.matters(child):
                referrers.setdefault(id(child), each)
                if id(child) not in known:
                    known.add(id(child))
                    objects.append(child)

    sources: Queue = deque()
    # PyTorch keeps these for their owners: a tensor's storage, and a parameter's gradient.
    lone_arrays: Queue = deque()
    readers = arrays.readers()
    for each in over(objects):
        if id(each) not in referrers:
            queue = lone_arrays if id(type(each)) in readers else sources
            queue.append(begin(Root("native", type_name(type(each))), each))
    if not walk.follow([sources, walk.library_code], budget):
        return False
    # What is left is reachable only from a cycle.
    reached = {id(each) for each in over(objects) if id(each) in walk.seen}
    roots = cycles(over(objects), referrers, reached)
    return walk.follow([roots], budget) and walk.follow([lone_arrays], budget)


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
