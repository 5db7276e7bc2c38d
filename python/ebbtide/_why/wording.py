"""What kind of holder a path is, what to call it, and how to release the memory."""

import re
from collections import deque
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from ebbtide import _native
from ebbtide._why import frames, paths
from ebbtide._why.objects import derives, is_a, module_name, type_name
from ebbtide._why.walk import Graph, Node, Root, Variable

_PLAN_CACHE_MODULE = "cupy.fft._cache"
_PLANS = Root("plan_cache", "")


class Hold(NamedTuple):
    """What paths have in common that are shown as one holder."""

    root: Root
    # `exception`, `autograd`, `plan_cache`, `view`, `suspended`, or empty for plain references.
    way: str = ""
    # An exception's type, and the variable and frame of an exception or a generator.
    saved: str = ""
    through: str = ""


class Wording(NamedTuple):
    kind: str
    text: str
    remedy: str | None


def classify(node: Node) -> tuple[Hold, Node]:
    """Also returns the part of the path that is worth showing."""
    way, saved, through, end = "", "", "", node
    link = node
    # From the array back to the root, so the outermost reason wins.
    while (parent := link[1]) is not None:
        value = link[0]
        kind = type(value)
        if kind is Graph:
            way, saved, through, end = "autograd", "", "", parent
        elif kind is Variable:
            through = f"`{value.name}` in {frames.whereabouts(value.frame)}"
            way, saved, end = "suspended", "", parent
        elif derives(kind, BaseException):
            way, saved, end = "exception", saved or type_name(kind), link
        elif kind is TracebackType or kind is FrameType:
            way, end = "exception", link
        elif kind is not list and kind is not dict and module_name(kind) == _PLAN_CACHE_MODULE:
            return Hold(_PLANS, "plan_cache"), link
        link = parent
    return Hold(link[0], way, saved, through), end


def describe(hold: Hold, node: Node, arrays: int, shown_bytes: int) -> Wording:
    """`node` is the last one that the paths to its `arrays` have in common."""
    root = hold.root
    if hold.way == "plan_cache":
        clear = "Run `cupy.fft.config.get_plan_cache().clear()`"
        return Wording("plan_cache", "CuPy's FFT plan cache", clear)
    path = paths.expression(node)
    name, remedy_of_root = _name(root, path), remedy(root, path, arrays)
    if hold.way == "exception":
        return _exception(hold, name, remedy_of_root)
    if hold.way == "suspended":
        return Wording(root.kind, f"{name}, through {hold.through}", remedy_of_root)
    # If the user has no name for the root, the remedy is the root's, whatever lies on the path.
    is_named = root.kind in ("global", "local")
    kind = hold.way if hold.way and is_named else root.kind
    if hold.way == "autograd":
        many = is_a(path.target, list, tuple, dict, deque)
        text = f"the autograd graphs in {name}" if many else f"the autograd graph of {name}"
        detach = f"Detach what goes into `{path.text}`" if many else f"Detach `{path.text}`"
        return Wording(kind, text, detach if is_named else remedy_of_root)
    if hold.way == "view":
        shown = _native.format_size(shown_bytes)
        if arrays > 1:
            text, copy = f"{arrays:,} views of {shown} in all", "Copy what goes into `{}`"
        else:
            text, copy = f"a view of {shown}", "Replace `{}` with a copy"
        remedy_of_view = copy.format(path.text) if is_named else remedy_of_root
        return Wording(kind, f"{name}, {text}", remedy_of_view)
    return Wording(kind, f"{name} ({arrays:,} arrays)" if arrays > 1 else name, remedy_of_root)


def together(wordings: list[Wording]) -> Wording:
    """Several holders of the same memory, all of which must release it."""
    first = wordings[0]
    text = " and ".join(each.text for each in wordings)
    remedies = list(dict.fromkeys(each.remedy for each in wordings))
    if None in remedies:
        return Wording(first.kind, text, None)
    rest = [each[0].lower() + each[1:] for each in remedies[1:] if each]
    return Wording(first.kind, text, " and ".join([first.remedy or "", *rest]))


def _name(root: Root, path: paths.Path) -> str:
    name = f"`{path.text}`"
    if not path.is_whole and path.target is not None:
        name += f" (a `{type_name(type(path.target))}`)"
    return {
        "global": f"global {name}",
        "local": f"local {name} in {root.where}",
        "history": f"output history {name}",
        "library": f"a library's {name}",
        "cycle": f"a reference cycle, as {name}",
        "native": f"native code or an unfinished expression, as {name}",
    }.get(root.kind, name)


def remedy(root: Root, path: paths.Path, arrays: int) -> str | None:
    if root.kind == "history":
        return _history_remedy(root, path)
    if root.kind not in ("global", "local"):
        return {
            "cycle": "Run `gc.collect()`",
            "handled": "Leave the `except` block",
            "last": "Run `ebbtide.recover()`",
        }.get(root.kind)
    target: Any = path.target
    if type_name(type(target)) == "_lru_cache_wrapper":
        return f"Run `{path.text}.cache_clear()`"
    if (arrays > 1 or not path.is_whole) and is_a(target, list, dict, set, deque):
        return f"Clear `{path.text}`"
    return f"Delete `{path.text}`"


def _history_remedy(root: Root, path: paths.Path) -> str:
    if entry := re.match(r"Out\[(\d+)\]", path.text):
        return f"Run `%xdel _{entry[1]}`"
    if root.name == "Out":
        return "Run `%reset -f out`"
    return f"Run `%xdel {root.name}`" if root.name.isidentifier() else f"Delete `{root.name}`"


def _exception(hold: Hold, name: str, remedy: str | None) -> Wording:
    if hold.root.kind == "handled":
        text = f"the {hold.saved or 'exception'} that is being handled"
    elif hold.root.kind == "cycle":
        text = f"the {hold.saved or 'traceback'} in a reference cycle"
    else:
        text = f"the {hold.saved or 'traceback'} saved in {name}"
    through = f", through {hold.through}" if hold.through else ""
    return Wording("exception", text + through, remedy)
