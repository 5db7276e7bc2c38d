"""Works out why a request failed, and what would let the program finish.

Wrong advice is worse than none: a remedy is given only if the figures leave room for it to work.
"""

from dataclasses import dataclass
from typing import Any

from ebbtide import _native
from ebbtide._why import account, frames, spare
from ebbtide._why.budget import Budget
from ebbtide._why.roles import ROLES, Census, Parameter
from ebbtide._why.roots import Roots
from ebbtide._why.spare import Spare, Step
from ebbtide._why.usage import Usage

# The share of the room that has to be left for even the smallest batch.
_BATCH_SHARE = 0.05
# Adafactor updates one parameter at a time, with up to this many temporaries of its size.
_ADAFACTOR_TEMPORARIES = 3

_SMALLER_BATCH = Step("smaller_batch", None, "use a smaller batch or shorter sequences")
_ACCUMULATE = _SMALLER_BATCH._replace(
    text="use a smaller batch (gradient accumulation keeps its effective size)"
)
_CHECKPOINT = Step("checkpoint", None, "turn on activation checkpointing")
_NO_GRAD = Step("no_grad", None, "run it under `torch.no_grad()` if no backward pass follows")
_LIGHTER = Step("lighter_optimizer", None, "use an optimiser with little state, such as Adafactor")
_FEWER_TOKENS = Step("fewer_tokens", None, "generate fewer tokens or fewer sequences at once")


@dataclass
class _Needs:
    """What a training step needs of one card, whatever the batch."""

    optimizer: str = ""
    gradients_bytes: int = 0
    gradients_to_come_bytes: int = 0
    state_bytes: int = 0
    state_to_come_bytes: int = 0
    temporaries_bytes: int = 0
    largest_bytes: int = 0


def _needs(census: Census, parameters: dict[int, Parameter]) -> _Needs:
    needs = _Needs()
    trained = [(parameters[key], it) for key, it in census.training.items() if key in parameters]
    # An unknown optimiser is taken to keep as much for each parameter as it has for the first ones.
    begun = [(each, it) for each, it in trained if it.state_bytes and it.kind.copies is None]
    seen = sum(it.state_bytes for _, it in begun) / (sum(each.size_bytes for each, _ in begun) or 1)
    for parameter, (kind, state_bytes) in trained:
        size_bytes = parameter.size_bytes
        whole_bytes = int(size_bytes * (seen if kind.copies is None else kind.copies))
        needs.optimizer = kind.name
        needs.state_bytes += max(whole_bytes, state_bytes)
        needs.state_to_come_bytes += max(whole_bytes - state_bytes, 0)
        needs.temporaries_bytes += size_bytes * kind.has_temporaries
    for parameter in [each for each, _ in trained] or parameters.values():
        needs.gradients_bytes += parameter.size_bytes
        needs.gradients_to_come_bytes += 0 if parameter.gradient_bytes else parameter.size_bytes
        needs.largest_bytes = max(needs.largest_bytes, parameter.size_bytes)
    return needs


def advise(
    failure: dict[str, Any], errors: list[BaseException], census: Census, budget: Budget
) -> None:
    """Fills in the cause and the remedies. `errors` is as for `Usage`."""
    roots = Roots(errors[0], budget.pace)
    usage = Usage(errors, roots.own_namespaces, budget)
    found = spare.find(failure["card"], roots, usage, budget)
    needed_bytes = max(failure["asked_bytes"] - failure["free_bytes"], 1)
    roles = account.card_of(failure["account"], failure["card"]).get("roles") or {}
    is_torchs = roles and failure["asked_by"]["library"] not in ("CuPy", "Numba", "JAX")
    ways = _from_roles(failure, roles, census, usage, found) if is_torchs else []
    needed_bytes = max(needed_bytes, failure.get("to_come_bytes", 0) - failure["free_bytes"])
    if failure.get("cause"):
        # Nobody knows how much more the step will ask for, so a little room would not be enough.
        live_bytes = sum(roles[f"{role}_bytes"] for role in (*ROLES, "other"))
        needed_bytes = max(needed_bytes, live_bytes // 4)
    if steps := found.plan(needed_bytes):
        if all(step.action in ("delete", "recover", "leave_except") for step in steps):
            steps[-1] = steps[-1]._replace(text=f"{steps[-1].text} first")
        if frames.shell() is not None and any(step.action == "delete" for step in steps):
            steps[-1] = steps[-1]._replace(text=f"{steps[-1].text} (unless a later cell needs it)")
        if any(step.action == "detach" for step in steps):
            # They pile up with each step, so neither smaller steps nor more room would do.
            failure["spill_bytes"], ways = None, [way for way in ways if way == [_NO_GRAD]]
        failure["cause"] = None
        ways.insert(0, steps)
    failure["remedies"] = [
        {
            "text": " and ".join(step.text for step in way),
            "steps": [{"action": step.action, "name": step.name} for step in way],
        }
        for way in ways
    ]


def _from_roles(
    failure: dict[str, Any], roles: dict[str, Any], census: Census, usage: Usage, found: Spare
) -> list[list[Step]]:
    """Also sets the failure's cause and what is to come, and rules out a spill of unknown size."""
    parameters, gradients, state, saved, other = (
        roles[f"{role}_bytes"] for role in (*ROLES, "other")
    )
    size, asked = _native.format_size, failure["asked_bytes"]
    room = parameters + gradients + state + saved + other + failure["free_bytes"]
    room += failure.get("spill_bytes") or 0
    room -= account.card_of(failure["account"], failure["card"])["spilled_bytes"]
    for_a_batch = int(_BATCH_SHARE * room)
    failure["to_come_bytes"] = 0

    if usage.is_moving_a_model():
        on_host = sum(each.size_bytes for each in census.parameters.values() if each.card == -1)
        failure["to_come_bytes"] = max(on_host - asked, 0)
        return []

    is_in_step = usage.is_in_step()
    is_in_backward = any(frame.f_code.co_name == "backward" for frame in usage.failed)
    has_optimizer = bool(census.training)
    will_train = (has_optimizer or usage.may_backpropagate()) and not usage.is_evaluating()
    is_training = is_in_step or is_in_backward or (saved > 0 and will_train)
    trainable = {
        key: each
        for key, each in census.parameters.items()
        if each.card == failure["card"] and each.requires_grad
        if each.address not in found.forgotten
    }
    needs = _needs(census, trainable) if is_training else _Needs()
    all_gradients = gradients + needs.gradients_to_come_bytes
    all_state = state + needs.state_to_come_bytes
    to_come = needs.gradients_to_come_bytes + needs.state_to_come_bytes + needs.temporaries_bytes
    failure["to_come_bytes"] = to_come
    fixed = parameters + gradients + state + to_come
    # A step that has begun shows that the batch fits beside the weights and their gradients.
    batch_has_fitted = is_in_step or needs.state_bytes > needs.state_to_come_bytes
    with_lighter = parameters + all_gradients + _ADAFACTOR_TEMPORARIES * needs.largest_bytes
    with_lighter += all_state - needs.state_bytes
    if is_in_step:
        # No activations are left to make room.
        room -= saved + other
    can_be_lighter = needs.state_bytes >= needs.gradients_bytes / 2 > 0 and with_lighter < room

    if is_training and (fixed + for_a_batch > room or (is_in_step and fixed > other)):
        parts = {
            "parameters": parameters,
            "gradients": all_gradients,
            f"{needs.optimizer}'s state": all_state,
            "a step's temporaries": needs.temporaries_bytes,
        }
        listed = ", ".join(f"{size(n)} for {part}" for part, n in parts.items() if n)
        failure["cause"] = (
            f"Whatever the batch, training needs {size(fixed)}: {listed}. "
            f"There is room for {size(room)} in all."
        )
        if not can_be_lighter:
            return []
        return [[_LIGHTER] if batch_has_fitted else [_LIGHTER, _SMALLER_BATCH]]

    is_in_forward = usage.is_in_forward()
    ways: list[list[Step]] = []
    cache_bytes, is_in_a_pass = found.cache_bytes, is_in_backward or (saved and is_in_forward)
    if cache_bytes > saved and 2 * (cache_bytes + asked) >= other:
        failure["cause"] = f"The cache of keys and values has grown to {size(cache_bytes)}."
        ways = [[_FEWER_TOKENS]]
    elif (is_in_a_pass or 4 * saved > asked) and 2 * (saved + asked) >= other:
        failure["cause"] = "The activations that are saved for the backward pass do not fit."
        if not will_train:
            ways = [[_NO_GRAD], [_SMALLER_BATCH]]
        else:
            ways = [[_ACCUMULATE]]
            # Checkpoints drop what the layers save, and do nothing for one huge tensor.
            if not census.uses_checkpoints and saved >= 4 * asked:
                ways.append([_CHECKPOINT])
            if can_be_lighter and state > saved + asked:
                ways.append([_LIGHTER])
    elif is_in_forward and 4 * asked >= other and fixed + for_a_batch <= room:
        failure["cause"] = "The forward pass does not fit."
        ways = [[_SMALLER_BATCH]]
    if ways:
        # The pass has not ended, so no size for `--spill` is known to be enough.
        failure["spill_bytes"] = None
    return ways
