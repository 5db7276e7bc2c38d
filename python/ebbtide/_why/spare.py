"""Finds the memory that the failing code could do without, and the steps that would free it.

All that the code still uses is followed first, so nothing that it leads to is ever called spare.
Then each unused name is followed by itself, since all the names of a block have to go.
"""

import re
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebbtide._why import paths, wording
from ebbtide._why.arrays import Extent
from ebbtide._why.budget import Budget, Pace
from ebbtide._why.lines import rounded
from ebbtide._why.objects import is_a, is_a_shells, module_name, type_name
from ebbtide._why.roots import Roots, locals_of
from ebbtide._why.usage import Usage
from ebbtide._why.walk import Ids, Node, Queue, Root, Walk, begin

_MOST_STEPS = 4
_CACHE_NAME = re.compile(r"(?i)(^|_)(past|kv)|key_values")


class Step(NamedTuple):
    """As the ledger's, with its text."""

    action: str
    name: str | None
    text: str


class Freeable(NamedTuple):
    """What some steps would free of one block."""

    steps: frozenset[Step]
    size_bytes: int


class Spare(NamedTuple):
    # By address.
    blocks: dict[int, Freeable]
    # What a transformer's cache of keys and values holds.
    cache_bytes: int
    # The addresses that only unused names lead to.
    forgotten: set[int]

    def plan(self, needed_bytes: int, without: Container[int] = ()) -> list[Step]:
        """A few steps that free that much, or none. The blocks `without` cannot be freed."""
        sizes: Counter[frozenset[Step]] = Counter()
        for address, block in self.blocks.items():
            if address not in without:
                sizes[block.steps] += block.size_bytes
        steps: frozenset[Step] = frozenset()
        for more, _ in sizes.most_common():
            if len(steps | more) <= _MOST_STEPS:
                steps |= more
                if sum(size for each, size in sizes.items() if each <= steps) >= needed_bytes:
                    return sorted(steps, key=_order)
        return []


def _order(step: Step) -> tuple[bool, str]:
    """`%reset` removes the names that `%xdel` needs."""
    return "%reset" in step.text, step.text


@dataclass(slots=True)
class _Reach:
    """The paths from one root, to one block or to many."""

    node: Node
    shown_bytes: int = 0
    arrays: int = 0

    def add(self, node: Node, shown_bytes: int) -> None:
        self.node = paths.common(self.node, node)
        self.shown_bytes += shown_bytes
        self.arrays += 1


class _Beyond(set[int]):
    """As a walk's `seen`, it also has the members of another set, which it leaves alone."""

    def __init__(self, base: Ids) -> None:
        self._base = base

    def __contains__(self, identity: Any) -> bool:
        return identity in self._base or super().__contains__(identity)


# A root, and whether it leads there only through an autograd graph.
_Way = tuple[Root, bool]


def find(card: int, roots: Roots, usage: Usage, budget: Budget) -> Spare:
    """It finds nothing spare if it runs out of time."""
    blocks: dict[int, tuple[Extent, dict[_Way, _Reach]]] = {}
    cached: dict[int, int] = {}

    def found(extent: Extent, node: Node) -> None:
        if extent.card not in (None, card):
            return
        if _is_in_a_cache(node):
            cached[extent.address] = extent.size_bytes
        hold, node = wording.classify(node)
        _, ways = blocks.setdefault(extent.address, (extent, {}))
        way = hold.root, hold.way == "autograd"
        ways.setdefault(way, _Reach(node)).add(node, extent.shown_bytes)

    fixed, used, unused = _sort_roots(roots, usage, budget.pace)
    changeable, droppable = ({node[0] for node, _ in queue} for queue in (used, unused))
    walk = Walk(found)
    walk.exclude((*roots.excluded, *map(id, (*usage.frames, *usage.errors))))
    finished = walk.follow([fixed], budget) and walk.follow([used], budget)
    cache_bytes, in_use = sum(cached.values()), walk.seen
    needed = set(blocks)
    for start in unused:
        walk.seen = _Beyond(in_use)
        finished = finished and walk.follow([deque([start])], budget)
    if not finished:
        return Spare({}, cache_bytes, set())

    freeable: dict[int, tuple[list[tuple[Root, str]], int]] = {}
    reaches: dict[tuple[Root, str], _Reach] = {}
    for extent, ways in blocks.values():
        actions = {}
        for (root, is_saved), reach in ways.items():
            is_a_view = 2 * rounded(reach.shown_bytes) <= extent.size_bytes
            if root in droppable:
                actions[root, "drop"] = reach
            elif root in changeable and (is_saved or is_a_view):
                actions[root, "detach" if is_saved else "copy"] = reach
            else:
                break
        else:
            copied = (reach for (_, action), reach in actions.items() if action == "copy")
            freed_bytes = extent.size_bytes - sum(it.shown_bytes for it in copied)
            freeable[extent.address] = list(actions), freed_bytes
            for key, reach in actions.items():
                reaches.setdefault(key, _Reach(reach.node)).add(reach.node, 0)

    steps = {key: _step(*key, reach, usage) for key, reach in reaches.items()}
    with_steps = {
        address: Freeable(frozenset(filter(None, map(steps.get, keys))), size_bytes)
        for address, (keys, size_bytes) in freeable.items()
        if all(steps[key] for key in keys)
    }
    return Spare(with_steps, cache_bytes, blocks.keys() - needed)


def kept_by_libraries(
    spare: Spare, roots: Roots, usage: Usage, budget: Budget
) -> tuple[dict[int, Node], bool]:
    """The spare blocks that a library's globals would still lead to, and whether it finished.

    Libraries are most of the heap, so this is worth asking only once there is a plan.
    """
    kept: dict[int, Node] = {}
    # To change what goes into a container works whoever else refers to the container.
    dropped = {
        address
        for address, block in spare.blocks.items()
        if any(step.action not in ("copy", "detach") for step in block.steps)
    }

    def found(extent: Extent, node: Node) -> None:
        if extent.address in dropped:
            kept.setdefault(extent.address, node)

    modules, cleared = roots.of_libraries_beyond_reach()
    walk = Walk(found)
    walk.exclude((*roots.excluded, *cleared, *map(id, (*usage.frames, *usage.errors))))
    return kept, not dropped or walk.follow([modules, walk.library_code], budget)


def _sort_roots(roots: Roots, usage: Usage, pace: Pace) -> tuple[Queue, Queue, Queue]:
    """The libraries' variables, the user's that are in use, and the user's that are not."""
    fixed: Queue = deque()
    used: Queue = deque()
    exceptions = roots.exceptions()
    unused: Queue = deque(begin(*each) for each in (*roots.history(), *exceptions))
    # Leaving an `except` block deletes its variable.
    handled = {id(value) for root, value in exceptions if root.kind == "handled"}
    for frame in usage.frames:
        if not is_a_shells(frame.f_globals):
            for root, value in locals_of(frame, ""):
                if not usage.is_the_users(frame):
                    fixed.append(begin(root, value))
                elif usage.uses_local(frame, root.name):
                    used.append(begin(root, value))
                elif id(value) not in handled:
                    unused.append(begin(root, value))
    for root, value, namespace in roots.globals():
        pace.give_way()
        if usage.uses_global(namespace, root.name.rpartition(".")[2]):
            used.append(begin(root, value))
        elif id(value) not in handled:
            unused.append(begin(root, value))
    return fixed, used, unused


def _step(root: Root, action: str, reach: _Reach, usage: Usage) -> Step | None:
    path = paths.expression(reach.node)
    is_many = is_a(path.target, list, tuple, dict, deque)
    if action == "copy":
        text = "copy what goes into `{}`" if is_many else "replace `{}` with a copy"
        return Step("copy", path.text, text.format(path.text)) if path.is_whole else None
    if action == "detach":
        # One tensor's graph is that of the step under way.
        is_a_plain_list = path.text == root.name and type(path.target) is list
        if not is_many or usage.may_backpropagate_from(root.name, is_a_plain_list):
            return None
        return Step("detach", path.text, f"detach what goes into `{path.text}`")
    if root.kind in ("global", "local"):
        function = f" in {root.where.partition(' at ')[0]}" if root.where else ""
        return Step("delete", root.name, f"delete `{root.name}`{function}")
    text = wording.remedy(root, path, reach.arrays) or ""
    action = {"handled": "leave_except", "last": "recover"}.get(root.kind, "drop_history")
    return Step(action, path.text if root.kind == "history" else None, text[:1].lower() + text[1:])


def _is_in_a_cache(node: Node) -> bool:
    """Hugging Face's classes, or the names that such a cache usually has."""
    link = node
    while (parent := link[1]) is not None:
        kind = type(link[0])
        if module_name(kind) == "transformers.cache_utils" or "KVCache" in type_name(kind):
            return True
        link = parent
    return bool(_CACHE_NAME.search(link[0].name))
