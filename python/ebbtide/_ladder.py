"""The rungs that only Python can climb, on the thread whose request was refused."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ebbtide import _caches, _driver, _library, _native

T = TypeVar("T")

# While a program spills, every request is refused at first. Collecting garbage may then take this
# share of its time.
_COLLECTING_SHARE = 0.02
_LEAST_PAUSE_S = 1.0

_spilling = False
_next_collection_at = 0.0


def climb(attempt: Callable[[int, bool], T], size: int, card: int, refusal: str) -> T:
    """Calls `attempt(size, may_spill)` at each rung, for a request that the pool has refused.

    Only a refusal's text is kept: an exception in a local would tie its frames into a cycle.
    """
    for may_spill in rungs(size, card):
        try:
            return attempt(size, may_spill)
        except _native.OutOfMemory as error:
            refusal = str(error)
    raise _native.OutOfMemory(refusal)


def rungs(size: int, card: int, pooled: bool = True) -> Iterator[bool]:
    """Frees more at each step, and yields `may_spill` for the caller's next attempt.

    The caller leaves the loop when an attempt succeeds, and raises its own error if none does.
    """
    global _spilling
    if not _could_ever_fit(size, card):
        yield True
        return
    was_spilling, _spilling = _spilling, False
    # The pool's free pages serve a pooled request as they are. The driver needs them back.
    reclaim = _caches.empty if pooled else _caches.give_back
    if reclaim(_library.PATIENCE_S):
        yield False
    if pooled and was_spilling and time.monotonic() < _next_collection_at:
        yield from _spill()
    for step in (collect_garbage, _caches.drop_work_areas):
        step()
        # What the step dropped has gone to a cache, not to the card.
        reclaim(_library.PATIENCE_S)
        yield False
    if pooled:
        yield from _spill()
    # The hooks have asked the neighbours at each refusal by the driver.
    elif not _library.settings().hooked and _native.ask_for_room(card, size):
        yield False


def _spill() -> Iterator[bool]:
    """An attempt that may spill first asks the user's other processes to trim."""
    global _spilling
    _spilling = True
    yield True
    _spilling = False


def _could_ever_fit(size: int, card: int) -> bool:
    limit_bytes = _native.stats(card)["limit_bytes"]
    return size <= _driver.card_bytes(card) and (limit_bytes is None or size <= limit_bytes)


def collect_garbage() -> None:
    global _next_collection_at
    began = time.monotonic()
    # A finalizer that one pass runs can leave garbage for the next.
    if gc.collect():
        gc.collect()
    now = time.monotonic()
    _next_collection_at = now + max((now - began) / _COLLECTING_SHARE, _LEAST_PAUSE_S)
