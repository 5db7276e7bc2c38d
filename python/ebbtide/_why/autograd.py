"""What a PyTorch tensor keeps alive where the collector cannot see: its gradient and its graph."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import GetSetDescriptorType
from typing import Any

from ebbtide._why.objects import class_attribute, class_dicts, is_a

_BACKWARD_CALLS = ("_engine_run_backward", "backward", "grad")


def _field(owner: Any, name: str) -> Any:
    """One that PyTorch defines natively, whatever a subclass has put in front of it."""
    for names in reversed(class_dicts(type(owner))):
        if is_a(names.get(name), GetSetDescriptorType):
            return names[name].__get__(owner)
    return None


def _is_in_backward(frame: Any) -> bool:
    code = frame.f_code
    return code.co_name in _BACKWARD_CALLS and "/torch/autograd/" in code.co_filename


class Graphs:
    """Visits each node once, however many tensors lead to it."""

    def __init__(self) -> None:
        # Python's handle on a node has a steady id only for as long as it is held.
        self._visited: dict[int, object] = {}
        self._getters: dict[int, list[Any]] = {}
        self.met_backward = False

    def forget(self) -> None:
        self._visited.clear()

    def _may_read(self) -> bool:
        """A backward pass frees saved tensors and replaces gradients without the GIL."""
        running = any(map(_is_in_backward, sys._current_frames().values()))
        self.met_backward |= running
        return not running

    def links(self, tensor: Any) -> tuple[Any, Any]:
        """Its gradient and the last node of its graph, or None for either."""
        fields = vars(sys.modules["torch._C"].TensorBase)
        if not fields["requires_grad"].__get__(tensor) or not self._may_read():
            return None, None
        try:
            node = fields["grad_fn"].__get__(tensor)
        except RuntimeError:
            # A view that was made under `no_grad`, of a tensor that has changed since.
            return None, None
        # Any other tensor warns when it is asked for its gradient.
        has_gradient = node is None or fields["retains_grad"].__get__(tensor)
        return fields["grad"].__get__(tensor) if has_gradient else None, node

    def contents(self, last: Any) -> Iterator[Any]:
        """What the graph has saved, with a None for each node so that the caller can stop."""
        waiting = [last]
        while waiting:
            node = waiting.pop()
            if node is None or id(node) in self._visited:
                continue
            if not self._may_read():
                return
            self._visited[id(node)] = node
            saved = self._saved(node)
            with suppress(Exception):
                waiting += [earlier for earlier, _ in _field(node, "next_functions")]
            yield None
            yield from saved

    def _saved(self, node: Any) -> list[Any]:
        kind = type(node)
        if id(kind) not in self._getters:
            self._getters[id(kind)] = _getters(kind)
        # What a function of the user's has put on its `ctx`.
        found = gc.get_referents(node)
        for getter in self._getters[id(kind)]:
            saved = _without_hooks(getter, node)
            found += saved if type(saved) is tuple else [saved]
        return found


def _getters(kind: type) -> list[Any]:
    """PyTorch's own descriptors for the tensors that a class of nodes holds."""
    function = class_attribute(kind, "_forward_cls")
    if function is not None and class_attribute(function, "clear_saved_tensors_on_access"):
        return []
    fields = {
        name: field
        for names in class_dicts(kind)
        for name, field in names.items()
        if is_a(field, GetSetDescriptorType)
    }
    saved = [name.removeprefix("_raw") for name in fields if name.startswith("_raw_saved_")]
    return [fields[name] for name in (*saved, "saved_tensors", "variable") if name in fields]


def _refuse_calls(_frame: object, event: str, _argument: object) -> None:
    if event == "call":
        raise RuntimeError("no hook may run")


def _without_hooks(getter: Any, node: Any) -> Any:
    """A saved tensor, or None where it has been freed or has an unpack hook.

    A hook may copy to the GPU or recompute a checkpoint, and PyTorch does not say whether there is
    one. So any Python function is stopped before its first instruction.
    """
    if sys.getprofile() is not None:
        return None
    sys.setprofile(_refuse_calls)
    try:
        return getter.__get__(node)
    except Exception:
        return None
    finally:
        sys.setprofile(None)
