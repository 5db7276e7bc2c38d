"""What the failing code was doing, and which of the program's names it still needs."""

import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from ebbtide._why import frames, liveness
from ebbtide._why.liveness import Position
from ebbtide._why.objects import (
    class_dicts,
    exception_field,
    imported,
    instance_dict,
    is_a,
    is_the_users,
    module_name,
    package_of,
    values_of,
)


class Usage:
    """`errors` are the failure and the exceptions that it has led to. When in doubt, it is used."""

    def __init__(self, errors: list[BaseException], namespaces: list[dict[str, Any]]) -> None:
        tracebacks = [exception_field(each, "__traceback__") for each in errors]
        failed = [entry for each in tracebacks for entry in frames.entries(each)]
        places = {
            frame: (frame.f_lasti, frame.f_lineno)
            for stack in map(frames.stack, sys._current_frames().values())
            for frame in stack
            if package_of(frame.f_globals) != "ebbtide"
        }
        places |= {entry.tb_frame: (entry.tb_lasti, entry.tb_lineno) for entry in failed}
        self.failed = [entry.tb_frame for entry in failed]
        self.errors, self.frames = errors, list(places)
        self._positions = {
            frame: Position(frame.f_code, offset, line or 0)
            for frame, (offset, line) in places.items()
            if is_the_users(frame.f_globals)
        }
        # What may yet be called, by the id of its globals.
        self._functions = {id(each): set(_functions(each)) for each in namespaces}
        for frame in self._positions:
            _, *inner = liveness.with_inner(frame.f_code)
            self._functions.setdefault(id(frame.f_globals), set()).update(inner)
        self._reads = {
            key: {name for code in codes for name in liveness.shared_reads(code)}
            for key, codes in self._functions.items()
        }
        codes = {frame.f_code for frame in self._positions}.union(*self._functions.values())
        self._mentioned = {name for code in codes for name in code.co_names}
        self._library_backpropagates = any(
            liveness.backpropagates(frame.f_code.co_names)
            for frame in self.failed
            # A module's call sets up its backward hooks.
            if frame not in self._positions and package_of(frame.f_globals) != "torch"
        )

    def may_backpropagate(self) -> bool:
        return self._library_backpropagates or liveness.backpropagates(self._mentioned)

    def is_the_users(self, frame: FrameType) -> bool:
        return frame in self._positions

    def uses_local(self, frame: FrameType, name: str) -> bool:
        return self._positions[frame].uses(name)

    def uses_global(self, namespace: dict[str, Any], name: str) -> bool:
        is_importable = dict.get(namespace, "__name__") not in ("__main__", "__mp_main__")
        if name in self._reads[id(namespace)] or (is_importable and name in self._mentioned):
            return True
        return any(
            position.uses(name)
            for frame, position in self._positions.items()
            if frame.f_globals is namespace and name not in frame.f_code.co_varnames
        )

    def may_backpropagate_from(self, name: str, is_a_plain_list: bool) -> bool:
        """Whether a backward pass may need the graphs that a variable leads to."""
        if not self.may_backpropagate():
            return False
        if not is_a_plain_list or any(name in reads for reads in self._reads.values()):
            return True
        # What a function computes from the items may go to its caller.
        return any(
            leads_there or frame.f_code.co_name != "<module>"
            for frame, position in self._positions.items()
            for leads_there in position.uses_of_items(name)
        )

    def is_inside(self, module: str, kind: str, *methods: str) -> bool:
        """Whether the failure came from one of these methods, of an instance of that class."""
        running = (frame for frame in self.failed if frame.f_code.co_name in methods)
        receivers = (dict(frames.variables(frame)).get("self") for frame in running)
        return any(is_a(each, imported(module, kind)) for each in receivers)


def _functions(namespace: dict[str, Any]) -> Iterator[CodeType]:
    """Those that it has defined, also as methods, behind decorators or in earlier cells."""
    waiting, known = values_of(namespace), set[int]()
    for value in waiting:
        if id(value) in known:
            continue
        known.add(id(value))
        if type(value) is FunctionType and value.__globals__ is namespace:
            yield from liveness.with_inner(value.__code__)
        if is_a(value, type):
            if module_name(value) == dict.get(namespace, "__name__"):
                waiting += class_dicts(value)[0].values()
        elif any(type(value) is each for each in (staticmethod, classmethod, MethodType)):
            waiting.append(value.__func__)
        elif type(value) is property:
            waiting.append(value.fget)
        else:
            waiting.append(dict.get(instance_dict(value), "__wrapped__"))
