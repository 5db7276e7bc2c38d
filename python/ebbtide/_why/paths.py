"""Writes a chain of references as the expression that a user would type."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress, count, repeat
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from ebbtide._why.objects import class_dicts, imported, instance_dict, is_a, text_of
from ebbtide._why.walk import Gradient, Node

_LONGEST_KEY = 40
_MISSING: Any = object()
# A PyTorch module shows what is in these as its own attributes.
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")


class Path(NamedTuple):
    text: str
    # What the text stands for. Where the next step has no expression, that is not the last object.
    target: Any
    is_whole: bool


def common(first: Node, second: Node) -> Node:
    """The last node that two paths from one root share."""
    while first is not second:
        if first[2] < second[2]:
            first, second = second, first
        if first[1] is None:
            break
        first = first[1]
    return first


def expression(node: Node) -> Path:
    objects = [node[0]]
    while node[1] is not None:
        node = node[1]
        objects.append(node[0])
    root, target, *rest = reversed(objects)
    steps, owner, holds_attributes = [root.name], None, root.kind == "library"
    for child in rest:
        step = _step(target, child, holds_attributes)
        if step is None:
            return Path("".join(steps), owner if holds_attributes else target, False)
        in_table = step in _MODULE_TABLES and is_a(
            owner if holds_attributes else target, imported("torch.nn.modules.module", "Module")
        )
        holds_attributes = in_table or (not step and is_a(child, dict))
        steps.append("" if in_table else step)
        owner, target = (owner if in_table and is_a(target, dict) else target), child
    return Path("".join(steps), owner if holds_attributes else target, True)


def _find(labels: Iterable[Any], values: Iterable[Any], wanted: Any) -> Any:
    """One native call, so no other thread changes the container meanwhile."""
    with suppress(RuntimeError):
        return next(compress(labels, map(is_, values, repeat(wanted))), _MISSING)
    return _MISSING


def _step(parent: Any, child: Any, holds_attributes: bool) -> str | None:
    """Empty for the step to an object's own dictionary, and None where there is no expression."""
    if type(child) is Gradient:
        return ".grad"
    if type(parent) is Gradient:
        return ""
    if is_a(parent, dict):
        key = _find(dict.keys(parent), dict.values(parent), child)
        if key is not _MISSING:
            return attribute(key) if holds_attributes else f"[{_literal(key)}]"
    sequences: list[Any] = [list, tuple, deque]
    for sequence in sequences:
        if is_a(parent, sequence):
            index = _find(count(), sequence.__iter__(parent), child)
            if index is not _MISSING:
                return f"[{index}]"
    attributes = instance_dict(parent)
    if child is attributes or (is_a(parent, type) and type(child) is dict):
        return ""
    if (key := _find(attributes.keys(), attributes.values(), child)) is not _MISSING:
        return attribute(key)
    return _field(parent, child)


def _field(parent: Any, child: Any) -> str | None:
    """Slots, and the fields of the interpreter's own types."""
    if child is type(parent):
        return ".__class__"
    if type(parent) is CellType:
        return ".cell_contents"
    if type(parent) is FunctionType:
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(parent, name) is child:
                return f".{name}"
    for names in class_dicts(type(parent)):
        for name, descriptor in list(names.items()):
            # An empty slot raises.
            with suppress(AttributeError, TypeError):
                if type(descriptor) is MemberDescriptorType and descriptor.__get__(parent) is child:
                    return attribute(name)
    return None


def attribute(key: object) -> str:
    name = text_of(key)
    if name.isidentifier():
        return f".{name}"
    # The layers of a PyTorch `Sequential` have numbers for names.
    return f"[{name}]" if name.isdecimal() else f".__dict__[{_literal(key)}]"


def _literal(key: Any, may_nest: bool = True) -> str:
    kind = type(key)
    if kind is str or kind is bytes:
        text = repr(key[: _LONGEST_KEY + 1])
    elif kind is tuple and may_nest and 1 < len(key) <= 4:
        text = ", ".join(_literal(each, may_nest=False) for each in key)
    elif key is None or kind is bool or kind is float or (kind is int and key.bit_length() <= 64):
        text = repr(key)
    else:
        text = "..."
    return text if len(text) <= _LONGEST_KEY else "..."
