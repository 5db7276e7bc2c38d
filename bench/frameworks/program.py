"""What a workload's set-up hands to its worker."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    # Does the same work at every call, and waits for the card at the end.
    run: Callable[[], object]
    # How many steps, tokens or allocations a run has. Times are given for one.
    units: int
    # For a run that is too long to be its own warm-up.
    warm_up: Callable[[], object] | None = None
