"""Sorts PyTorch's memory by role, from the modules, optimisers and graphs that a walk meets."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ebbtide._why import arrays, optimizers, paths
from ebbtide._why.arrays import Extent
from ebbtide._why.autograd import Graphs
from ebbtide._why.budget import Budget
from ebbtide._why.objects import imported, instance_dict, is_a, text_of, type_name, values_of
from ebbtide._why.walk import Graph, Node

_OF_A_MODEL = ("parameters", "gradients", "optimizer_state")
# A storage that has several has the first.
ROLES = (*_OF_A_MODEL, "saved_activations")
_MOST_MODULES = 5
# A module with this many children for each class among them is a stack of layers, and stays whole.
_STACK_LAYERS = 4


class Parameter(NamedTuple):
    card: int | None
    address: int
    size_bytes: int
    requires_grad: bool
    gradient_bytes: int


class Training(NamedTuple):
    """What an optimiser has and will need for one parameter."""

    kind: optimizers.Kind
    state_bytes: int


@dataclass
class _Module:
    name: str
    kind: str
    parameters: list[int]
    children: dict[str, int]


@dataclass
class Census:
    """It keeps only ids and figures once it is flushed."""

    parameters: dict[int, Parameter] = field(default_factory=dict)
    training: dict[int, Training] = field(default_factory=dict)
    uses_checkpoints: bool = False
    _modules: dict[int, _Module] = field(default_factory=dict)
    _storages: dict[str, dict[int, Extent]] = field(default_factory=lambda: defaultdict(dict))
    _met: list[Node] = field(default_factory=list)

    def meet(self, node: Node) -> None:
        """`node` is that of a module or an optimiser."""
        self._met.append(node)

    def found(self, extent: Extent, node: Node) -> None:
        if node[1] is not None and type(node[1][0]) is Graph and extent.library == "PyTorch":
            self._storages["saved_activations"][extent.address] = extent

    def flush(self, graphs: Graphs, budget: Budget) -> None:
        met, self._met = self._met, []
        for node in met:
            budget.pace.give_way()
            if is_a(node[0], imported("torch.nn.modules.module", "Module")):
                self._read_module(node, graphs)
            else:
                self._read_optimizer(node[0], graphs, budget)

    def _read_module(self, node: Node, graphs: Graphs) -> None:
        fields = instance_dict(node[0])
        self.uses_checkpoints |= fields.get("gradient_checkpointing") is True
        own = [each for each in values_of(fields.get("_parameters")) if _is_tensor(each)]
        for parameter in own:
            self._read_parameter(parameter, graphs)
        table: Any = fields.get("_modules")
        children = list(dict.items(table)) if is_a(table, dict) else []
        path = paths.expression(node)
        # Its class says more than the argument of a method or of a wrapper, or a private path.
        is_named = path.is_whole and path.text not in ("self", "args[0]") and "._" not in path.text
        self._modules[id(node[0])] = _Module(
            path.text if is_named else "",
            type_name(type(node[0])),
            list(map(id, own)),
            {text_of(name): id(child) for name, child in children},
        )

    def _read_parameter(self, parameter: Any, graphs: Graphs) -> None:
        if id(parameter) in self.parameters or not (extents := list(_extents(parameter))):
            return
        gradient, _ = graphs.links(parameter)
        self.parameters[id(parameter)] = Parameter(
            extents[0].card,
            extents[0].address,
            self._count("parameters", parameter),
            vars(sys.modules["torch._C"].TensorBase)["requires_grad"].__get__(parameter),
            self._count("gradients", gradient),
        )

    def _read_optimizer(self, optimizer: Any, graphs: Graphs, budget: Budget) -> None:
        for parameter, kind, state in optimizers.parameters(optimizer):
            budget.pace.give_way()
            self._read_parameter(parameter, graphs)
            state_bytes = sum(self._count("optimizer_state", each) for each in state)
            if id(parameter) in self.parameters:
                self.training[id(parameter)] = Training(kind, state_bytes)

    def _count(self, role: str, tensor: Any) -> int:
        """Returns the tensor's own size, since many may share one flat storage."""
        extents = list(_extents(tensor))
        self._storages[role].update((extent.address, extent) for extent in extents)
        return sum(min(extent.shown_bytes, extent.size_bytes) for extent in extents)

    def roles(self, card: dict[str, Any]) -> dict[str, Any] | None:
        """The ledger's `Roles` for a card of the account."""
        sizes, counted = Counter[str](), set[int]()
        for role in ROLES:
            for address, extent in self._storages[role].items():
                if extent.card == card["card"] and address not in counted:
                    counted.add(address)
                    sizes[role] += extent.size_bytes
        if not sizes.total():
            return None
        return {f"{role}_bytes": sizes[role] for role in ROLES} | {
            "other_bytes": max(_torchs_bytes(card) - sizes.total(), 0),
            "modules": self._largest_modules(card["card"]),
        }

    def count_the_host_as(self, card: dict[str, Any]) -> None:
        """For a model that has left the card since the failure, if it can have been on it."""
        number, moved = card["card"], [self._storages[role] for role in _OF_A_MODEL]
        extents = [extent for storages in moved for extent in storages.values()]
        is_on_the_host = all(each.card == -1 for each in self.parameters.values())
        if not is_on_the_host or sum(each.size_bytes for each in extents) > _torchs_bytes(card):
            return
        for storages in moved:
            storages |= {key: each._replace(card=number) for key, each in storages.items()}
        self.parameters = {key: it._replace(card=number) for key, it in self.parameters.items()}
        card["roles"] = self.roles(card)

    def _largest_modules(self, card: int) -> list[dict[str, Any]]:
        """Whole models, but one that has most of the memory is split into its children."""
        modules, sizes, counted = self._modules, dict[int, int](), set[int]()
        children: dict[int, list[tuple[str, int]]] = {}

        def weigh(key: int) -> int:
            """What is shared, such as a tied weight, belongs to the first module that has it."""
            sizes[key], children[key] = 0, []
            for each in set(modules[key].parameters) - counted:
                counted.add(each)
                if (parameter := self.parameters.get(each)) and parameter.card == card:
                    sizes[key] += parameter.size_bytes + parameter.gradient_bytes
                    sizes[key] += self.training[each].state_bytes if each in self.training else 0
            for name, child in modules[key].children.items():
                if child in modules and child not in sizes:
                    children[key].append((name, child))
                    child_bytes = weigh(child)
                    sizes[key] += child_bytes
            return sizes[key]

        inner = {child for module in modules.values() for child in module.children.values()}
        shown = {key: modules[key].name or modules[key].kind for key in modules if key not in inner}
        half_bytes = sum(map(weigh, shown)) / 2
        while shown:
            largest = max(shown, key=sizes.__getitem__)
            parts = children[largest]
            is_a_stack = len(parts) >= _STACK_LAYERS * len({modules[key].kind for _, key in parts})
            if is_a_stack or sum(sizes[key] for _, key in parts) <= half_bytes:
                break
            name = shown.pop(largest)
            shown |= {key: name + paths.attribute(step) for step, key in parts}
        order = sorted(filter(sizes.get, shown), key=lambda key: -sizes[key])[:_MOST_MODULES]
        return [
            {"name": shown[key], "class": modules[key].kind, "size_bytes": sizes[key]}
            for key in order
        ]


def _torchs_bytes(card: dict[str, Any]) -> int:
    lines = [line for line in card["sites"] if line["library"] == "PyTorch"]
    return sum(line["live_bytes"] + line["spilled_bytes"] for line in lines)


def _is_tensor(value: object) -> bool:
    return is_a(value, imported("torch._C", "TensorBase"))


def _extents(tensor: Any) -> Iterator[Extent]:
    if not _is_tensor(tensor):
        return
    # A class that dispatches in Python, as `DTensor` does, has its data in its attributes.
    is_wrapper = arrays.dispatches_in_python(type(tensor))
    for each in values_of(instance_dict(tensor)) if is_wrapper else [tensor]:
        if _is_tensor(each) and not arrays.dispatches_in_python(type(each)):
            yield from arrays.extents(arrays.torch_tensor, each)
