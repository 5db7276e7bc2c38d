"""Follows references outwards from roots, breadth first, and reports each array that it reaches.

Going outwards finds arrays that the collector does not track, and gives the shortest path. Only
objects on a path that is still wanted are held, since the program may be running meanwhile.
"""

import enum
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType, TracebackType
from typing import Any, Protocol

from ebbtide._native import IdSet
from ebbtide._why import arrays, frames
from ebbtide._why.autograd import Graphs
from ebbtide._why.budget import Budget
from ebbtide._why.objects import (
    can_refer,
    derives,
    imported,
    instance_dict,
    is_the_users,
    module_name,
    text_of,
)

# A container yields this many items and then queues again, so a huge one starves nothing else.
_BATCH = 512
# No group of roots gets more than this before the others have had theirs.
_FIRST_SLICE_S = 0.1
# Paths are cut here: deeper objects become direct children of their ancestor at this depth.
_MAX_DEPTH = 40


@dataclass(eq=False, slots=True)
class Root:
    """Where a path begins. It holds no object, so it may outlive the search."""

    kind: str
    name: str
    # For a local: the function, the line and the thread.
    where: str = ""


@dataclass(eq=False, slots=True)
class Variable:
    """The step from a saved or suspended frame to one of its variables."""

    name: str
    frame: FrameType
    value: Any


@dataclass(eq=False, slots=True)
class Gradient:
    """The step from a tensor to its `.grad`."""

    value: Any


@dataclass(eq=False, slots=True)
class Graph:
    """The step from a tensor to all that its autograd graph has saved."""

    last: Any


# An object, the node that led to it, and its depth. The first node of a path holds a `Root`.
Node = tuple[Any, "Node | None", int]
Queue = deque[tuple[Node, "Iterator[Any] | None"]]


class Ids(Protocol):
    def __contains__(self, identity: int, /) -> bool: ...
    def add(self, identity: int, /) -> None: ...


class _Handling(enum.Enum):
    SKIP = enum.auto()
    PLAIN = enum.auto()
    ARRAY = enum.auto()
    # A PyTorch module or optimiser.
    OWNER = enum.auto()
    # A class or a function. The libraries' are most of the heap and hardly ever hold an array.
    CODE = enum.auto()
    # These are followed last, so that they are named only for memory that nothing else holds.
    SAVED = enum.auto()
    GRAPH = enum.auto()
    # A temporary object of the walk's own, so its id is not recorded.
    STEP = enum.auto()


def begin(root: Root, value: Any) -> tuple[Node, Iterator[Any]]:
    return (root, None, 0), iter([value])


def begin_inside(root: Root, namespace: dict[str, Any]) -> tuple[Node, Iterator[Any]]:
    """One root for all of a module's globals."""

    def values() -> Iterator[Any]:
        yield from list(dict.values(namespace))

    return (namespace, (root, None, 0), 1), values()


def _variables(frame: FrameType) -> list[Variable]:
    return [Variable(name, frame, value) for name, value in frames.variables(frame)]


class Walk:
    def __init__(
        self,
        found: Callable[[arrays.Extent, Node], None],
        met_owner: Callable[[Node], None] = lambda _: None,
    ) -> None:
        self.seen: Ids = IdSet()
        self.graphs = Graphs()
        # The libraries' classes and functions wait here until this is given to `follow`.
        self.library_code: Queue = deque()
        self._found, self._met_owner = found, met_owner
        self._owners = arrays.torch_owners()
        # By a module's name.
        self._is_a_library: dict[str, bool] = {}
        self._handlings: dict[int, _Handling] = {
            id(Variable): _Handling.STEP,
            id(Gradient): _Handling.STEP,
            id(Graph): _Handling.GRAPH,
        }
        # The types whose instances refer to just what the collector lists.
        self._ordinary: set[int] = set()
        self._readers: dict[int, arrays.Reader] = {}
        self._classes = arrays.classes()
        self._host_array = imported("numpy", "ndarray")
        self._saved: Queue = deque()
        self._graphs: Queue = deque()

    def follow(self, groups: Iterable[Queue], budget: Budget) -> bool:
        """An object gets its path from the first group to reach it. Returns whether it finished."""
        queues = [*groups, self._saved, self._graphs]
        for queue in queues:
            self._drain(queue, budget.part(1, _FIRST_SLICE_S))
        while any(queues) and budget.left_s() > 0:
            self._drain(next(filter(None, queues)), budget)
        finished = not any(queues)
        for queue in queues:
            queue.clear()
        self.graphs.forget()
        return finished

    def exclude(self, identities: Iterable[int]) -> None:
        for each in identities:
            self.seen.add(each)

    def matters(self, value: object) -> bool:
        return self._handling(type(value)) is not _Handling.SKIP

    def _handling(self, kind: type) -> _Handling:
        if id(kind) not in self._handlings:
            if reader := arrays.reader_for(kind, self._classes):
                self._readers[id(kind)], handling = reader, _Handling.ARRAY
            elif derives(kind, BaseException) or kind is TracebackType or kind is FrameType:
                handling = _Handling.SAVED
            elif kind is FunctionType or derives(kind, type):
                handling = _Handling.CODE
            elif any(derives(kind, base) for base in self._owners):
                handling = _Handling.OWNER
            else:
                is_followed = can_refer(kind) or kind is self._host_array
                handling = _Handling.PLAIN if is_followed else _Handling.SKIP
                if not (kind is list or kind is self._host_array or frames.can_suspend(kind)):
                    self._ordinary.add(id(kind))
            self._handlings[id(kind)] = handling
        return self._handlings[id(kind)]

    def _drain(self, queue: Queue, budget: Budget) -> None:
        """This loop is where the time goes, so the commonest types are told apart in line."""
        seen, handlings, skip, plain = self.seen, self._handlings, _Handling.SKIP, _Handling.PLAIN
        take, put, referents = queue.popleft, queue.append, gc.get_referents
        ordinary, unchecked = self._ordinary, _BATCH
        batch: Any
        while queue:
            if unchecked >= _BATCH:
                if budget.left_s() <= 0:
                    return
                unchecked = 0
            node, rest = take()
            if rest is None:
                value = node[0]
                kind = type(value)
                common = kind is FunctionType or kind is tuple or kind is dict or kind is CellType
                if common or id(kind) in ordinary:
                    batch = referents(value)
                elif kind is list and len(value) <= _BATCH:
                    batch = value.copy()
                else:
                    batch = self._children(value)
                if type(batch) is not list or len(batch) > _BATCH:
                    rest = iter(batch)
            if rest is not None:
                batch = list(islice(rest, _BATCH))
                if len(batch) == _BATCH:
                    put((node, rest))
            unchecked += len(batch) + 1
            parent, depth = (node, node[2] + 1) if node[2] <= _MAX_DEPTH else node[1:]
            for child in batch:
                kind = type(child)
                if kind is str or kind is CodeType or kind is int or child is None:
                    continue
                if kind is not dict and kind is not tuple:
                    handling = handlings.get(id(kind)) or self._handling(kind)
                    if handling is not plain:
                        if handling is not skip:
                            self._meet(handling, (child, parent, depth), queue)
                        continue
                if (identity := id(child)) not in seen:
                    seen.add(identity)
                    put(((child, parent, depth), None))

    def _meet(self, handling: _Handling, node: Node, queue: Queue) -> None:
        value = node[0]
        if handling is _Handling.STEP:
            queue.append((node, iter([value.value])))
        elif handling is _Handling.GRAPH:
            self._graphs.append((node, self.graphs.contents(value.last)))
        elif handling is _Handling.ARRAY:
            self._read(node, queue)
        elif id(value) not in self.seen:
            self.seen.add(id(value))
            if handling is _Handling.SAVED:
                queue = self._saved
            elif handling is _Handling.OWNER:
                self._met_owner(node)
            elif queue is not self.library_code and self._is_library_code(value):
                queue = self.library_code
            queue.append((node, None))

    def _is_library_code(self, value: Any) -> bool:
        """A closure is data: a decorator or a hook keeps the user's objects in one."""
        if type(value) is not FunctionType:
            name = module_name(value)
        elif value.__closure__ is None:
            name = text_of(dict.get(value.__globals__, "__name__"))
        else:
            return False
        if name not in self._is_a_library:
            namespace = instance_dict(sys.modules.get(name))
            self._is_a_library[name] = bool(namespace) and not is_the_users(namespace)
        return self._is_a_library[name]

    def _read(self, node: Node, queue: Queue) -> None:
        """Reports every reference to an array, since all must be dropped to free its memory."""
        array = node[0]
        reader = self._readers[id(type(array))]
        for extent in arrays.extents(reader, array):
            self._found(extent, node)
        if id(array) in self.seen:
            return
        self.seen.add(id(array))
        if reader is arrays.torch_tensor:
            children = gc.get_referents(array)
            with suppress(Exception):
                gradient, last = self.graphs.links(array)
                if gradient is not None:
                    children.append(Gradient(gradient))
                if last is not None:
                    children = [each for each in children if each is not last] + [Graph(last)]
            queue.append((node, iter(children)))

    def _children(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is list:
            return list.__iter__(value)
        if kind is TracebackType:
            return (entry.tb_frame for entry in frames.entries(value))
        if kind is FrameType:
            return [*_variables(value), value.f_back]
        if (frame := frames.suspended_in(value)) and id(frame) not in self.seen:
            self.seen.add(id(frame))
            # What it awaits or loops over is in no variable. Python 3.10 has that in the frame.
            unnamed = gc.get_referents(frame if sys.version_info < (3, 11) else value)
            own = _variables(frame)
            named = {id(each.value) for each in own}
            return [*own, *(each for each in unnamed if id(each) not in named)]
        if kind is self._host_array:
            return iter(value.flat if value.dtype.kind == "O" else ())
        return gc.get_referents(value)
