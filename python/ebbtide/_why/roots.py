"""Where the search begins: the names that a user could delete, the likeliest first."""

import builtins
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from types import FrameType, ModuleType
from typing import Any

from ebbtide._why import frames
from ebbtide._why.budget import Pace
from ebbtide._why.objects import (
    exception_field,
    instance_dict,
    is_a,
    is_a_shells,
    is_the_users,
    package_of,
    text_of,
)
from ebbtide._why.walk import Node, Queue, Root, begin, begin_inside

_HISTORY_NAME = re.compile(r"_{1,3}|_\d+|_oh|Out")


class Roots:
    """`failing` is an exception that is ending its thread or cell: its frames count as running."""

    def __init__(self, failing: BaseException | None, pace: Pace) -> None:
        self._failing = failing
        stacks = list(_stacks(failing))
        self._shell = frames.shell()
        modules = [each for each in list(sys.modules.values()) if is_a(each, ModuleType)]
        namespaces = chain(
            map(instance_dict, (sys.modules.get("__main__"), *modules)),
            (frame.f_globals for _, stack in stacks for frame in stack),
            [instance_dict(self._shell).get("user_ns", {})],
        )
        distinct: dict[int, dict[str, Any]] = {}
        self.own_namespaces: list[dict[str, Any]] = []
        self._libraries: list[dict[str, Any]] = []
        for each in namespaces:
            pace.give_way()
            if id(each) not in distinct:
                distinct[id(each)] = each
                (self.own_namespaces if is_the_users(each) else self._libraries).append(each)
        # No path leads through one of these, since each has a better name as a root.
        self.excluded = {
            *map(id, [*modules, *distinct.values(), self._shell, failing]),
            *(id(frame) for _, stack in stacks for frame in stack),
        }

    def of_the_program(self) -> list[Queue]:
        names: Queue = deque(begin(root, value) for root, value, _ in self.globals())
        others = map(_queue, (self.history(), self.exceptions()))
        return [names, *self._locals(the_users=True), *others]

    def of_libraries(self, among: set[int] | None = None) -> list[Queue]:
        """`among` has the ids of the modules' namespaces that are wanted, if not all are."""
        modules: Queue = deque(
            _inside(each) for each in self._libraries if among is None or id(each) in among
        )
        modules.append(begin_inside(Root("library", "get_ipython()"), instance_dict(self._shell)))
        return [*self._locals(the_users=False), modules]

    def of_libraries_beyond_reach(self) -> tuple[Queue, set[int]]:
        """The libraries' globals that no remedy clears, and the ids that lead to what one does."""
        shell_parts = list(instance_dict(self._shell).values())
        saved = [value for _, value in self.exceptions()] + [vars(sys).get("last_traceback")]
        modules: Queue = deque(
            _inside(each)
            for each in self._libraries
            if each is not vars(builtins) and not is_a_shells(each)
        )
        return modules, {*map(id, (*shell_parts, *saved))}

    def globals(self) -> Iterator[tuple[Root, Any, dict[str, Any]]]:
        """The program's own, each with its namespace."""
        hidden = instance_dict(self._shell).get("user_ns_hidden", {})
        for namespace in self.own_namespaces:
            module = text_of(dict.get(namespace, "__name__"))
            prefix = "" if module in ("", "__main__", "__mp_main__") else f"{module}."
            for key, value in list(dict.items(namespace)):
                name = text_of(key)
                if not (_HISTORY_NAME.fullmatch(name) and hidden.get(name) is value):
                    yield Root("global", prefix + name), value, namespace

    def history(self) -> list[tuple[Root, Any]]:
        fields = instance_dict(self._shell)
        results = _history(fields.get("user_ns", {}), fields.get("user_ns_hidden", {}))
        return [(Root("history", name), value) for name, value in results]

    def _locals(self, the_users: bool) -> list[Queue]:
        """Frames are not held: one whose function returns would keep its variables alive."""
        return [
            _queue(locals_of(frame, thread))
            for thread, stack in _stacks(self._failing)
            for frame in stack
            if is_the_users(frame.f_globals) == the_users
        ]

    def exceptions(self) -> list[tuple[Root, Any]]:
        handled: list[Any] = [
            each[1] if type(each) is tuple else each for each in sys._current_exceptions().values()
        ]
        if self._failing is not None:
            handled += [exception_field(self._failing, it) for it in ("__context__", "__cause__")]
        # The traceback is nearly always that of the exception, which says more.
        has_value = vars(sys).get("last_value") is not None
        names = ("last_value", "last_exc") if has_value else ("last_exc", "last_traceback")
        return [(Root("handled", ""), each) for each in handled] + [
            (Root("last", f"sys.{name}"), vars(sys).get(name)) for name in names
        ]


def _queue(roots: Iterable[tuple[Root, Any]]) -> Queue:
    return deque(begin(root, value) for root, value in roots)


def _inside(library: dict[str, Any]) -> tuple[Node, Iterator[Any]]:
    return begin_inside(Root("library", text_of(dict.get(library, "__name__"))), library)


def _history(visible: dict[str, Any], hidden: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """IPython has up to four names for one result. The most informative is enough."""
    outputs = hidden.get("Out")
    outputs = outputs.copy() if type(outputs) is dict else {}
    named = set(map(id, outputs.values()))
    # `%reset -f out` can leave the last three results behind, so each of them is a root by itself.
    latest = {id(hidden[name]) for name in ("_", "__", "___") if name in hidden}
    numbers = {id(value): key for key, value in outputs.items() if id(value) in latest}
    yield from ((f"Out[{key}]", outputs[key]) for key in numbers.values() if type(key) is int)
    yield "Out", {key: value for key, value in outputs.items() if id(value) not in latest}
    for name in ("_", "__", "___"):
        if id(value := hidden.get(name)) not in named:
            is_visible = dict.get(visible, name) is value
            yield name if is_visible else f"get_ipython().user_ns_hidden['{name}']", value
    # Python's own prompt.
    yield "builtins._", vars(builtins).get("_")


def _stacks(failing: BaseException | None) -> Iterator[tuple[str, list[FrameType]]]:
    """Each with its thread's name, which is empty for the main thread."""
    if failing is not None:
        traceback = exception_field(failing, "__traceback__")
        yield "", _foreign(entry.tb_frame for entry in frames.entries(traceback))
    # Not `current_thread()`, which would register the library's thread for good.
    threads = {instance_dict(each).get("_ident"): each for each in threading.enumerate()}
    # A frame of ours in a variable of ours would be a cycle, and keep all its callers' variables.
    for ident, stack in map(_foreign_stack, sys._current_frames().items()):
        thread = threads.get(ident)
        name = text_of(instance_dict(thread).get("_name")) or str(ident)
        yield "" if thread is threading.main_thread() else name, stack


def _foreign_stack(entry: tuple[int, FrameType]) -> tuple[int, list[FrameType]]:
    ident, innermost = entry
    return ident, _foreign(frames.stack(innermost))


def _foreign(stack: Iterable[FrameType]) -> list[FrameType]:
    return [frame for frame in stack if package_of(frame.f_globals) != "ebbtide"]


def locals_of(frame: FrameType, thread: str) -> list[tuple[Root, Any]]:
    where = frames.whereabouts(frame) + (f", on thread {thread}" if thread else "")
    return [(Root("local", name, where), value) for name, value in frames.variables(frame)]
