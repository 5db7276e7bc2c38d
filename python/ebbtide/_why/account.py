"""The library's account, completed with what only Python knows."""

import copy
import json
from typing import Any

from ebbtide import _caches, _library, _native, _session
from ebbtide._adapters.base import Usage
from ebbtide._why import frames, holders
from ebbtide._why.roles import Census

# For a caller that is waiting. On an idle machine the search stops sooner, at `holders.WORK_S`.
TIMEOUT_S = 10.0

CardAccount = dict[str, Any]
# Cached bytes that some line of a library still counts as live.
Unplaced = list[tuple[CardAccount, str, int]]

# What the last out-of-memory report advised.
last_remedies: list[dict[str, Any]] = []


def take(wall_s: float) -> dict[str, Any]:
    _session.notice_frameworks()
    account: dict[str, Any] = json.loads(_native.account())
    complete(account, wall_s)
    return account | {"remedies": copy.deepcopy(last_remedies)}


def without_holders() -> dict[str, Any]:
    _session.notice_frameworks()
    account: dict[str, Any] = json.loads(_native.account())
    _apply_usage(account)
    return account


def complete(
    account: dict[str, Any], wall_s: float, failing: BaseException | None = None
) -> Census:
    census = Census()
    if _library.settings().disabled:
        return census
    unplaced = _apply_usage(account)
    try:
        census = holders.fill_in(account, wall_s, failing)
    except Exception as error:
        account["notes"].append(f"The search for holders failed with {error!r}.")
    _place_cached(account, unplaced)
    for part in (*account["cards"], account["pinned"]):
        for line in part["sites"]:
            frames.name_cell(line["place"])
    return census


def to_json(data: dict[str, Any]) -> str:
    # A file's name can hold half of a surrogate pair, which is not valid in JSON.
    return json.dumps(data, ensure_ascii=False).encode(errors="replace").decode()


def _apply_usage(account: dict[str, Any]) -> Unplaced:
    """Corrects an account with the figures that the frameworks keep for themselves."""
    unplaced: Unplaced = []
    pinned = account["pinned"]
    for adapter in _caches.adapters:
        try:
            figures = adapter.usage()
            if pinned["held_bytes"] and (cached_bytes := adapter.cached_pinned_bytes()):
                pinned["caches"].append({"library": adapter.title, "cached_bytes": cached_bytes})
        except Exception as error:
            account["notes"].append(f"{adapter.title} gave no figures: {error!r}.")
            continue
        for number, usage in figures.items():
            if usage.cached_bytes and (card := card_of(account, number)):
                unplaced.append((card, adapter.title, _move_to_cached(card, adapter.title, usage)))
    return unplaced


def card_of(account: dict[str, Any], number: int) -> CardAccount:
    """Empty if the process has neither a context nor memory there."""
    return next((card for card in account["cards"] if card["card"] == number), {})


def library_of(card: CardAccount, title: str) -> dict[str, Any]:
    """Empty if it holds nothing there."""
    return next((each for each in card.get("libraries", ()) if each["library"] == title), {})


def _move_to_cached(card: CardAccount, title: str, usage: Usage) -> int:
    """The hooks count a framework's cache as live. Returns the bytes moved without a known line."""
    queued = [block for block in card["blocks"] if block["address"] in usage.cached_at]
    card["blocks"] = [block for block in card["blocks"] if block["address"] not in usage.cached_at]
    for block in queued:
        line = card["sites"][block["site"]]
        line["blocks"] -= 1
        line["live_bytes"] -= _move(card, line["library"], block["size_bytes"])
    rest_bytes = usage.cached_bytes - sum(block["size_bytes"] for block in queued)
    # The account may be older than these figures, so what is known to be live has to stay.
    spare_bytes = library_of(card, title).get("live_bytes", 0) - usage.live_bytes
    moved_bytes = min(rest_bytes, spare_bytes)
    return _move(card, title, moved_bytes) if moved_bytes > 0 else 0


def _move(card: CardAccount, title: str, size_bytes: int) -> int:
    for entry in (card, library_of(card, title)):
        entry["live_bytes"] -= size_bytes
        entry["cached_bytes"] += size_bytes
    return size_bytes


def _place_cached(account: dict[str, Any], unplaced: Unplaced) -> None:
    """Once holders are known, takes the cached bytes from lines with none, and sorts again."""
    for card, title, size_bytes in unplaced:
        lines = [line for line in card["sites"] if line["library"] == title]
        for line in sorted(lines, key=_without_holder, reverse=True):
            taken_bytes = min(size_bytes, _without_holder(line))
            line["live_bytes"] -= taken_bytes
            size_bytes -= taken_bytes
    for card in account["cards"]:
        lines = card["sites"]
        order = [index for index, line in enumerate(lines) if _size(line)]
        order.sort(key=lambda index: -_size(lines[index]))
        moved_to = {old: new for new, old in enumerate(order)}
        card["sites"] = [lines[index] for index in order]
        blocks = [
            b | {"site": moved_to[b["site"]]} for b in card["blocks"] if b["site"] in moved_to
        ]
        card["blocks"] = sorted(blocks, key=lambda block: -block["size_bytes"])


def _size(line: dict[str, Any]) -> int:
    return int(line["live_bytes"] + line["spilled_bytes"])


def _without_holder(line: dict[str, Any]) -> int:
    return int(max(line["live_bytes"] - sum(each["kept_bytes"] for each in line["kept_by"]), 0))
