"""What PyTorch's optimisers keep for each parameter, also before their first step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ebbtide._why.objects import bases, instance_dict, is_a, module_name, type_name, values_of

# Tensors of a parameter's size. AdamW derives from Adam only in later releases.
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD", "Muon"), 1),
    **dict.fromkeys(("SGD", "Adafactor"), 0),
}


class Kind(NamedTuple):
    name: str
    # The size of its state, in multiples of the parameter's. None for an unknown optimiser.
    copies: int | None
    # Whether a step needs one more copy of all the parameters while it runs.
    has_temporaries: bool


def parameters(optimizer: Any) -> Iterator[tuple[Any, Kind, list[Any]]]:
    """Each with the values of its state. A wrapper, such as Accelerate's, has none."""
    fields = instance_dict(optimizer)
    table: Any = fields.get("state")
    if not is_a(table, dict):
        return
    # A lookup would call the tensor's `__hash__`.
    states = {id(parameter): state for parameter, state in list(dict.items(table))}
    for group in values_of(fields.get("param_groups")):
        if type(group) is dict:
            kind = _kind(type(optimizer), group)
            for parameter in values_of(group.get("params")):
                yield parameter, kind, values_of(states.get(id(parameter)))


def _kind(of: type, group: dict[str, Any]) -> Kind:
    names = [type_name(each) for each in bases(of) if module_name(each).startswith("torch.optim")]
    known = next(filter(_COPIES.__contains__, names), None)
    if known is None:
        return Kind(type_name(of), None, False)
    momentum = group.get("momentum")
    extras = (
        group.get("amsgrad") is True,
        group.get("centered") is True,
        known in ("SGD", "RMSprop") and type(momentum) is float and momentum > 0,
    )
    is_in_place = group.get("fused") is True or group.get("foreach") is False
    return Kind(type_name(of), _COPIES[known] + sum(extras), _COPIES[known] > 0 and not is_in_place)
