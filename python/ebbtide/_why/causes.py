"""Tells from the memory by role why a PyTorch model did not fit, and what would change that."""

from dataclasses import dataclass
from typing import Any

from ebbtide import _native
from ebbtide._why import account
from ebbtide._why.roles import ROLES, Census, Parameter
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
NO_GRAD = Step("no_grad", None, "run it under `torch.no_grad()` if no backward pass follows")
_LIGHTER = Step("lighter_optimizer", None, "use an optimiser with little state, such as Adafactor")
_FEWER_TOKENS = Step("fewer_tokens", None, "generate fewer tokens or fewer sequences at once")

# The cause, and the ways out with the best first.
Diagnosis = tuple[str, list[list[Step]]]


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


class FailedRun:
    """The figures of a model at its failure, on one card. All are in bytes."""

    def __init__(
        self,
        failure: dict[str, Any],
        roles: dict[str, Any],
        census: Census,
        usage: Usage,
        found: Spare,
    ) -> None:
        parameters, gradients, state, saved, other = (
            roles[f"{role}_bytes"] for role in (*ROLES, "other")
        )
        self._parameters, self._state, self._saved, self._other = parameters, state, saved, other
        self._asked, self._cache = failure["asked_bytes"], found.cache_bytes
        self._uses_checkpoints = census.uses_checkpoints

        self._is_in_step, self._is_in_forward = usage.is_in_step(), usage.is_in_forward()
        self._is_in_backward = any(frame.f_code.co_name == "backward" for frame in usage.failed)
        may_train = bool(census.training) or usage.may_backpropagate()
        self._will_train = may_train and not usage.is_evaluating()
        self._is_training = (
            self._is_in_step or self._is_in_backward or (saved > 0 and self._will_train)
        )

        trainable = {
            key: each
            for key, each in census.parameters.items()
            if each.card == failure["card"] and each.requires_grad
            if each.address not in found.forgotten
        }
        needs = self._needs = _needs(census, trainable) if self._is_training else _Needs()
        self._all_gradients = gradients + needs.gradients_to_come_bytes
        self._all_state = state + needs.state_to_come_bytes
        self.to_come_bytes = (
            needs.gradients_to_come_bytes + needs.state_to_come_bytes + needs.temporaries_bytes
        )
        self._fixed = parameters + gradients + state + self.to_come_bytes

        room = parameters + gradients + state + saved + other + failure["free_bytes"]
        room += failure.get("spill_bytes") or 0
        room -= account.card_of(failure["account"], failure["card"])["spilled_bytes"]
        # In the optimiser's step no activations are left to make room.
        self._room = room - (saved + other) * self._is_in_step
        self._has_room_for_a_batch = self._fixed + int(_BATCH_SHARE * room) <= self._room

    def _can_be_lighter(self) -> bool:
        needs = self._needs
        lighter = self._parameters + self._all_gradients + self._all_state - needs.state_bytes
        lighter += _ADAFACTOR_TEMPORARIES * needs.largest_bytes
        return bool(needs.state_bytes >= needs.gradients_bytes / 2 > 0 and lighter < self._room)

    def whatever_the_batch(self) -> Diagnosis | None:
        """If it is the weights, their gradients and the optimiser that do not fit."""
        # A step may also be what meets a card that the program has filled with something else.
        is_the_cause = (
            self._fixed > self._other if self._is_in_step else not self._has_room_for_a_batch
        )
        if not (self._is_training and is_the_cause):
            return None
        needs, size = self._needs, _native.format_size
        parts = {
            "parameters": self._parameters,
            "gradients": self._all_gradients,
            f"{needs.optimizer}'s state": self._all_state,
            "a step's temporaries": needs.temporaries_bytes,
        }
        listed = ", ".join(f"{size(n)} for {part}" for part, n in parts.items() if n)
        cause = (
            f"Whatever the batch, training needs {size(self._fixed)}: {listed}. "
            f"There is room for {size(self._room)} in all."
        )
        if not self._can_be_lighter():
            return cause, []
        # A step that has begun shows that the batch fits beside the weights and their gradients.
        batch_has_fitted = self._is_in_step or needs.state_bytes > needs.state_to_come_bytes
        return cause, [[_LIGHTER] if batch_has_fitted else [_LIGHTER, _SMALLER_BATCH]]

    def in_this_pass(self) -> Diagnosis | None:
        """If it is what goes with the batch or the length of the sequences."""
        saved, other, asked, cache = self._saved, self._other, self._asked, self._cache
        if cache > saved and 2 * (cache + asked) >= other:
            cause = f"The cache of keys and values has grown to {_native.format_size(cache)}."
            return cause, [[_FEWER_TOKENS]]
        is_in_a_pass = self._is_in_backward or (saved and self._is_in_forward)
        if (is_in_a_pass or 4 * saved > asked) and 2 * (saved + asked) >= other:
            cause = "The activations that are saved for the backward pass do not fit."
            return cause, self._for_activations()
        if self._is_in_forward and 4 * asked >= other and self._has_room_for_a_batch:
            return "The forward pass does not fit.", [[_SMALLER_BATCH]]
        return None

    def _for_activations(self) -> list[list[Step]]:
        if not self._will_train:
            return [[NO_GRAD], [_SMALLER_BATCH]]
        ways = [[_ACCUMULATE]]
        # Checkpoints drop what the layers save, and do nothing for one huge tensor.
        if not self._uses_checkpoints and self._saved >= 4 * self._asked:
            ways.append([_CHECKPOINT])
        if self._can_be_lighter() and self._state > self._saved + self._asked:
            ways.append([_LIGHTER])
        return ways
