"""What the failing code was doing, and which of the program's names it still needs."""

import functools
import sys
from collections.abc import Iterable
from itertools import chain
from types import CodeType, FrameType, FunctionType
from typing import Any

from ebbtide._native import HeapScan
from ebbtide._why import frames, heap_scan, liveness
from ebbtide._why.budget import Budget
from ebbtide._why.liveness import Position
from ebbtide._why.objects import (
    exception_field,
    imported,
    instance_dict,
    is_a,
    is_the_users,
    package_of,
)

_MODULE = ("torch.nn.modules.module", "Module")
_OPTIMIZER = ("torch.optim.optimizer", "Optimizer")


class Usage:
    """`errors` are the failure and the exceptions that it has led to. When in doubt, it is used."""

    def __init__(
        self, errors: list[BaseException], namespaces: list[dict[str, Any]], budget: Budget
    ) -> None:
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
        self._places = places
        self.errors, self.frames = errors, list(places)
        self._positions = {
            frame: self._position(frame) for frame in places if is_the_users(frame.f_globals)
        }
        # What may yet be called, by the id of its globals.
        self._functions = {id(each): set[CodeType]() for each in namespaces}
        for function in heap_scan.within(budget, HeapScan(kinds=[id(FunctionType)])):
            known = self._functions.get(id(function.__globals__))
            # A running module has a function object too.
            if known is not None and function.__code__.co_flags & frames.IS_FUNCTION:
                known.update(liveness.with_inner(function.__code__))
        for frame in self._positions:
            _, *inner = liveness.with_inner(frame.f_code)
            self._functions.setdefault(id(frame.f_globals), set()).update(inner)
        # To disassemble all of a large program would take seconds.
        self._shared_reads = functools.cache(liveness.shared_reads)
        codes = {frame.f_code for frame in self._positions}.union(*self._functions.values())
        self._mentioned = {name for code in codes for name in code.co_names}
        self._library_backpropagates = any(
            liveness.backpropagates(frame.f_code.co_names)
            for frame in self.failed
            # A module's call sets up its backward hooks.
            if frame not in self._positions and package_of(frame.f_globals) != "torch"
        )

    def _position(self, frame: FrameType) -> Position:
        offset, line = self._places[frame]
        return Position(frame.f_code, offset, line or 0)

    def _is_read(self, name: str, codes: Iterable[CodeType]) -> bool:
        mentioning = (code for code in codes if name in code.co_names or name in code.co_freevars)
        return any(name in self._shared_reads(code) for code in mentioning)

    def may_backpropagate(self) -> bool:
        return self._library_backpropagates or liveness.backpropagates(self._mentioned)

    def is_the_users(self, frame: FrameType) -> bool:
        return frame in self._positions

    def uses_local(self, frame: FrameType, name: str) -> bool:
        return self._positions[frame].uses(name)

    def uses_global(self, namespace: dict[str, Any], name: str) -> bool:
        is_importable = dict.get(namespace, "__name__") not in ("__main__", "__mp_main__")
        if name in self._mentioned and (
            is_importable or self._is_read(name, self._functions[id(namespace)])
        ):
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
        if not is_a_plain_list or self._is_read(name, chain(*self._functions.values())):
            return True
        # What a function computes from the items may go to its caller.
        return any(
            leads_there or frame.f_code.co_name != "<module>"
            for frame, position in self._positions.items()
            for leads_there in position.uses_of_items(name)
        )

    def is_in_forward(self) -> bool:
        return bool(self._calls(_MODULE, "forward"))

    def is_moving_a_model(self) -> bool:
        return bool(self._calls(_MODULE, "_apply"))

    def is_in_step(self) -> bool:
        """Lightning and L-BFGS run both passes inside the optimiser's step, as its closure."""
        steps = self._calls(_OPTIMIZER, "step")
        return bool(steps) and not self._position(steps[-1]).is_reading("closure")

    def is_evaluating(self) -> bool:
        """Whether a model in `eval()` mode has failed, in a loop that has no backward pass."""
        calls = self._calls(_MODULE, "_call_impl")
        if not calls or instance_dict(_receiver(calls[0])).get("training") is not False:
            return False
        callers = filter(None, map(self._positions.get, self.failed[: self.failed.index(calls[0])]))
        for position in reversed(list(callers)):
            names, is_a_loop = position.rest_of_the_round()
            if liveness.backpropagates(names):
                return False
            if is_a_loop:
                break
        return not self._library_backpropagates

    def _calls(self, kind: tuple[str, str], method: str) -> list[FrameType]:
        """The failed frames of that method, of an instance of that class."""
        running = (frame for frame in self.failed if frame.f_code.co_name == method)
        return [frame for frame in running if is_a(_receiver(frame), imported(*kind))]


def _receiver(frame: FrameType) -> object:
    return dict(frames.variables(frame)).get("self")
