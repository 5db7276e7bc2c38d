"""The out-of-memory report of a Python program."""

import copy
import json
import sys
import threading
from typing import Any

from ebbtide import _native
from ebbtide._adapters import ADAPTERS
from ebbtide._why import account, advice, frames, holders, oom_errors
from ebbtide._why.objects import exception_field, package_of
from ebbtide._why.oom_errors import OomError
from ebbtide._why.roles import Census

# A framework rounds a request up by less than this, and a figure in its message down by 1% at most.
_ROUNDING_BYTES = 32 << 20
_ATTEMPTS = 3
# Its trainer moves the model and the optimiser's state to the host before it passes an error on.
_LIGHTNING = ("lightning", "pytorch_lightning")
_FRAMEWORKS = {kind.title for kind in ADAPTERS.values()}
_RECOVER = "This error keeps its frames' variables alive. `ebbtide.recover()` frees them."

# Threads tend to run out of memory together, and each search would meet the other's objects.
_one_at_a_time = threading.Lock()


def text(oom: OomError, error: BaseException) -> str:
    """`error` is what has ended the program, thread or cell, and its frames are still alive."""
    # A fork can inherit it locked.
    locked = _one_at_a_time.acquire(timeout=account.TIMEOUT_S)
    try:
        failure = account.to_json(_failure(oom, error))
        account.last_remedies[:] = json.loads(_native.ways_out(failure))
        return _native.failure_text(failure)
    finally:
        if locked:
            _one_at_a_time.release()


def _failure(oom: OomError, error: BaseException) -> dict[str, Any]:
    seen = _seen_by_the_library(oom)
    # On a full card other threads' requests may end a search, and half of one misleads the advice.
    for _ in range(_ATTEMPTS):
        failure, census = _with_holders(oom, error, copy.deepcopy(seen))
        if holders.INTERRUPTED not in failure["account"]["notes"] and _advise(
            failure, error, census
        ):
            break
    else:
        failure["advice"].append(holders.INTERRUPTED)
    if frames.shell() is not None or hasattr(sys, "ps1"):
        failure["advice"].append(_RECOVER)
    return failure


def _with_holders(
    oom: OomError, error: BaseException, seen: dict[str, Any] | None
) -> tuple[dict[str, Any], Census]:
    held = seen["account"] if seen else json.loads(_native.account())
    census = account.complete(held, account.TIMEOUT_S, error)
    failure = seen or _from_the_exception(oom, held)
    asker = failure["asked_by"]
    asker["place"] = asker["place"] or oom.place
    frames.name_cell(asker["place"])
    if asker["library"] in ("", "unknown"):
        asker["library"] = oom.library
    failure["account"] = held
    entries = frames.entries(exception_field(error, "__traceback__"))
    under_lightning = any(package_of(each.tb_frame.f_globals) in _LIGHTNING for each in entries)
    if seen and under_lightning and (card := account.card_of(held, failure["card"])):
        census.count_the_host_as(card)
    return failure, census


def _advise(failure: dict[str, Any], error: BaseException, census: Census) -> bool:
    """False if it was interrupted, and has added nothing."""
    advised = dict(failure)
    try:
        with holders.searching(account.TIMEOUT_S) as budget:
            advice.advise(advised, oom_errors.up_to_the_failure(error), census, budget)
    except Exception as mistake:
        failure["advice"].append(f"The search for a remedy failed with {mistake!r}.")
        return True
    if not budget.pace.is_interrupted:
        failure.update(advised)
    return not budget.pace.is_interrupted


def _seen_by_the_library(oom: OomError) -> dict[str, Any] | None:
    """Its last failure, unless that was another one, from which the program has recovered."""
    if (encoded := _native.failure()) is None:
        return None
    failure: dict[str, Any] = json.loads(encoded)
    if oom.card not in (None, failure["card"]):
        return None
    asker, place = failure["asked_by"], oom.place
    if asker["library"] != oom.library and {asker["library"], oom.library} <= _FRAMEWORKS:
        return None
    if asker["place"] and place and asker["place"]["line"] != place["line"]:
        return None
    slack_bytes = _ROUNDING_BYTES + oom.asked_bytes // 100
    if oom.asked_bytes and abs(failure["asked_bytes"] - oom.asked_bytes) > slack_bytes:
        return None
    return None if _is_capped(oom, failure["account"], failure["card"]) else failure


def _is_capped(oom: OomError, held: dict[str, Any], number: int) -> bool:
    """Whether the framework's own limit was the cause. Its message names the limit either way."""
    return oom.cap is not None and _under_cap(oom, held, number) < oom.asked_bytes


def _under_cap(oom: OomError, held: dict[str, Any], number: int) -> int:
    assert oom.cap is not None
    library = account.library_of(account.card_of(held, number), oom.library)
    used_bytes: int = library.get("held_bytes", 0)
    return max(oom.cap.limit_bytes - used_bytes, 0)


def _from_the_exception(oom: OomError, held: dict[str, Any]) -> dict[str, Any]:
    """For a request that never reached the driver, as when a framework's own limit refuses it."""
    number = _native.current_card() if oom.card is None else oom.card
    if number is None:
        fullest = max(held["cards"], key=lambda card: card["held_bytes"], default={"card": 0})
        number = fullest["card"]
    card = account.card_of(held, number)
    used_bytes = (card["driver_bytes"] or card["held_bytes"] + card["context_bytes"]) if card else 0
    total_bytes, free_bytes = _native.card_bytes(number), card.get("free_bytes")
    if free_bytes is None:
        free_bytes = max(total_bytes - used_bytes, 0)
    limit_bytes, limited, sentences = card.get("limit_bytes"), False, []
    if limit_bytes is not None and limit_bytes - used_bytes < free_bytes:
        total_bytes, free_bytes, limited = limit_bytes, max(limit_bytes - used_bytes, 0), True
    if oom.cap and (_is_capped(oom, held, number) or oom.asked_bytes <= free_bytes):
        total_bytes, free_bytes = oom.cap.limit_bytes, _under_cap(oom, held, number)
        limited = True
        sentences.append(
            f"That limit is {oom.library}'s own, set by {oom.cap.set_by}, "
            "and spilling does not lift it."
        )
    return {
        "card": number,
        "asked_bytes": oom.asked_bytes,
        "free_bytes": free_bytes,
        "total_bytes": total_bytes,
        "limited": limited,
        "asked_by": {"library": oom.library, "purpose": None, "place": oom.place},
        "advice": sentences,
    }
