"""Lets go of what a saved exception keeps, so that a notebook can go on after a failure."""

import inspect
import sys
from contextlib import suppress
from typing import Any

from ebbtide import _api, _native, _reclaim
from ebbtide._why import account, frames, oom_errors
from ebbtide._why.display import printable
from ebbtide._why.objects import exception_field

_SAVED = ("last_exc", "last_value", "last_traceback", "last_type")
_CAN_RESUME = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_HOLDERS = 3


class Recovery(dict[str, Any]):
    """Plain data: it refers to none of the program's objects."""

    def __repr__(self) -> str:
        size = _native.format_size
        lines = [
            f"Freed {size(self['freed_bytes'])}, and gave {size(self['released_bytes'])} back to "
            f"the driver. {size(self['live_bytes'])} is still live."
        ]
        lines += [
            f"  {size(each['kept_bytes']):>10}  kept by {printable(each['text'])}"
            for each in self["kept_by"]
        ]
        return "\n".join(lines)


def recover() -> Recovery:
    before = account.without_holders()
    _drop_saved_exceptions()
    _reclaim.run_collector()
    _api.trim()
    after = account.take(account.TIMEOUT_S)
    return Recovery(
        freed_bytes=max(_live_bytes(before) - _live_bytes(after), 0),
        released_bytes=max(_held_bytes(before) - _held_bytes(after), 0),
        live_bytes=_live_bytes(after),
        kept_by=_largest_holders(after),
    )


def _live_bytes(held: dict[str, Any]) -> int:
    return sum(card["live_bytes"] + card["spilled_bytes"] for card in held["cards"])


def _held_bytes(held: dict[str, Any]) -> int:
    return sum(card["held_bytes"] for card in held["cards"])


def _largest_holders(held: dict[str, Any]) -> list[dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for line in (line for card in held["cards"] for line in card["sites"]):
        for holder in line["kept_by"]:
            same = merged.setdefault(holder["text"], holder | {"kept_bytes": 0})
            same["kept_bytes"] += holder["kept_bytes"]
    return sorted(merged.values(), key=lambda each: -each["kept_bytes"])[:_MOST_HOLDERS]


def _drop_saved_exceptions() -> None:
    """A shell keeps them in places of its own too, so their frames are emptied."""
    saved = [vars(sys).pop(name, None) for name in _SAVED]
    for latest in (*saved, sys.exc_info()[1]):
        for error in oom_errors.chain(latest) if isinstance(latest, BaseException) else ():
            for entry in list(frames.entries(exception_field(error, "__traceback__"))):
                entry.tb_next = None
                # Clearing would close a generator that has caught the exception and gone on.
                if not entry.tb_frame.f_code.co_flags & _CAN_RESUME:
                    # A frame that is still running refuses.
                    with suppress(RuntimeError):
                        entry.tb_frame.clear()
                        # Before Python 3.13 this empties the copy that showing a traceback makes.
                        entry.tb_frame.f_locals  # noqa: B018
