"""What the library asks of Python. It decides when, and the extension calls these by name.

Each says whether it may have freed anything. Only `collect_garbage` and `drop_work_areas` are sure
to run on the thread whose request was refused.
"""

import gc
import time
from importlib import import_module

from ebbtide import _caches, _native, _pinned
from ebbtide._messages import say_once

# A request is waiting, with a deadline of its own.
_REQUEST_TIMEOUT_S = 4.0
# Long enough for a fence to pass through an idle GPU. Captures cannot begin meanwhile.
_IDLE_TIMEOUT_S = 0.005
# The library waits 8 s for the answer. Beside busy threads the search sleeps most of the time.
_EXPLAIN_TIMEOUT_S = 6.0


def empty_caches() -> bool:
    return _caches.empty(_REQUEST_TIMEOUT_S) > 0


def trim() -> bool:
    deadline = time.monotonic() + _REQUEST_TIMEOUT_S
    has_freed = empty_caches()
    _pinned.give_back(max(deadline - time.monotonic(), _IDLE_TIMEOUT_S))
    return has_freed


def empty_caches_outside_torch() -> bool:
    """PyTorch holds its lock during its own request, so even to read its figures would block."""
    others = [adapter for adapter in _caches.adapters if not adapter.waits_under_lock]
    return _caches.empty(_REQUEST_TIMEOUT_S, others) > 0


def run_collector() -> None:
    # A finalizer that one pass runs can leave garbage for the next.
    if gc.collect():
        gc.collect()


def collect_garbage() -> bool:
    _native.end_searches()
    run_collector()
    # What it has dropped may have gone to a cache, and not to the card.
    empty_caches()
    return True


def drop_work_areas() -> bool:
    _caches.drop_work_areas()
    empty_caches()
    return True


def while_idle() -> bool:
    # A thread that has just begun to wait for the GPU may hold PyTorch's lock meanwhile.
    if not _caches.when_idle(lambda: None, _IDLE_TIMEOUT_S):
        return False
    _caches.empty(_IDLE_TIMEOUT_S)
    _pinned.while_idle(_IDLE_TIMEOUT_S)
    return True


def while_busy() -> bool:
    """Says whether the caches that are never reused are now empty."""
    unused = [adapter for adapter in _caches.adapters if not adapter.reuses_cache]
    _caches.empty(_IDLE_TIMEOUT_S, unused)
    return not _caches.worth_emptying(unused)


def explain() -> None:
    try:
        from ebbtide._why import budget, collector

        with collector.paused():
            # From the bottom up: to import all of it at once would stall a server's request.
            for name in budget.Pace().over(("walk", "wording", "roles", "garbage", "account")):
                account = import_module(f"ebbtide._why.{name}")
            _native.answer(account.to_json(account.take(_EXPLAIN_TIMEOUT_S)))
    except Exception as error:
        say_once(f"could not say what keeps memory alive: {error!r}")
