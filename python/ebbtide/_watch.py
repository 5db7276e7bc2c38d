"""Judges the memory that one stretch of a program allocates. The pytest plug-in is its user."""

import json
import re
import time
from typing import Any

from ebbtide import _caches, _library, _native, _reclaim
from ebbtide._why import account

# JAX, and PyTorch's backward pass, free on threads of their own, a moment after the work is done.
_LATE_FREES_S = 1.0
# What these allocate for themselves belongs to handles and plans, which frameworks keep for good.
_KEEPS_HANDLES = re.compile(r"cu[A-Z]\w+|MAGMA|MPI|NCCL|NVSHMEM|UCX")

Line = dict[str, Any]


class Watch:
    """A process has one at a time. It follows what is allocated from here until `close`."""

    def __init__(self) -> None:
        # A block from a framework's own cache would not be seen.
        _caches.empty(_library.TIMEOUT_S)
        self._unseen_before = _unseen_requests()
        _native.watch(True)

    def close(self) -> None:
        _native.close_watch()

    def stop(self) -> None:
        _native.watch(False)

    def blind_spot(self) -> str | None:
        """Says why no verdict can be trusted, if that is so."""
        for title, count in _unseen_requests().items():
            if count > self._unseen_before.get(title, 0):
                return (
                    f"{title}'s arrays cannot be checked, since it has its own allocator. Unless a "
                    "setting of yours chose that, it started too early: call ebbtide.install() at "
                    "the top of conftest.py, or use `ebbtide run pytest`."
                )
        return None

    def excess(self, limit: str) -> str | None:
        """The report on the cards whose peak has passed `limit`, if there are any."""
        reports = []
        for card in json.loads(_native.watched()):
            limit_bytes = _native.parse_size(limit, _native.card_bytes(card["card"]))
            if (peak_bytes := _total_bytes(card["at_peak"])) > limit_bytes:
                sizes = (peak_bytes, peak_bytes - limit_bytes, limit_bytes)
                peak, excess, allowed = map(_native.format_size, sizes)
                headline = (
                    f"GPU {card['card']} peaked at {peak}, {excess} over the limit of {allowed}"
                )
                reports.append(_report(headline, card["at_peak"]))
        return "\n".join(reports) or None

    def has_live_blocks(self) -> bool:
        """If not, `leaks` has nothing to report."""
        return bool(_leaked())

    def leaks(self) -> str | None:
        """The report on what is still live once all that could go has gone, if anything is."""
        if not self.has_live_blocks():
            return None
        _reclaim.run_collector()
        _caches.drop_work_areas()
        _caches.when_idle(lambda: None, _library.TIMEOUT_S)
        _caches.empty(_library.TIMEOUT_S)
        deadline = time.monotonic() + _LATE_FREES_S
        while (leaked := _leaked()) and time.monotonic() < deadline:
            time.sleep(0.1)
            # JAX drops what its threads have finished with only at a collection.
            _reclaim.run_collector()
        if not leaked:
            return None
        whole, reports = account.take(account.TIMEOUT_S), []
        for card, lines in leaked.items():
            for line in lines:
                line["kept_by"] = _holders(line, account.card_of(whole, card).get("sites", []))
            size = _native.format_size(_total_bytes(lines))
            reports.append(_report(f"{size} was left behind on GPU {card}", lines))
        return "\n".join(reports)


def _unseen_requests() -> dict[str, int]:
    return {it.title: _caches.guarded(it, it.unseen_requests) or 0 for it in _caches.adapters}


def _leaked() -> dict[int, list[Line]]:
    cards = json.loads(_native.watched())
    found = {card["card"]: list(filter(_is_a_leak, card["live"])) for card in cards}
    return {card: lines for card, lines in found.items() if lines}


def _is_a_leak(line: Line) -> bool:
    return line["purpose"] is None and not _KEEPS_HANDLES.fullmatch(line["library"])


def _holders(line: Line, accounted: list[Line]) -> list[dict[str, Any]]:
    """The account's line has the blocks from before the watch too."""
    return [
        holder | {"kept_bytes": min(holder["kept_bytes"], line["live_bytes"])}
        for other in accounted
        if all(other[key] == line[key] for key in ("library", "purpose", "place"))
        for holder in other["kept_by"]
    ]


def _total_bytes(lines: list[Line]) -> int:
    return sum(line["live_bytes"] for line in lines)


def _report(headline: str, lines: list[Line]) -> str:
    return f"{headline}\n{_native.lines_text(account.to_json({'sites': lines}))}".rstrip()
