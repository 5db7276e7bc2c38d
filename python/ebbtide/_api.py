"""The public functions that read and steer the budget."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from ebbtide import _arguments, _caches, _install, _library, _native, _notebook, _pinned, _session


@dataclass(frozen=True)
class Stats:
    """One card's account. What a framework caches in its own allocator counts as live here."""

    live_bytes: int
    """Allocated and not yet freed."""
    pending_bytes: int
    """Freed, but the GPU may still be using it."""
    cached_bytes: int
    """Free, and kept for reuse."""
    stranded_bytes: int
    """Free, but on a page that a live block pins."""
    held_bytes: int
    """Taken from the driver: the four above together."""
    forwarded_bytes: int
    """The part of `live_bytes` that the driver serves itself."""
    peak_live_bytes: int
    """The most that was ever live."""
    peak_held_bytes: int
    """The most that was ever held."""
    spilled_bytes: int
    """Live in host memory, and part of no figure above."""
    context_bytes: int
    """What the driver has taken for the process beyond `held_bytes`, as last measured."""
    limit_bytes: int | None
    """The most that held and context may be together, or None."""
    pinned_bytes: int
    """Host memory that the whole process has pinned, which is part of no figure above."""
    peak_spilled_bytes: int
    """The most that host pages ever held for blocks."""
    moved_out_bytes: int
    """Copied from the card to the host, to make room."""
    moved_back_bytes: int
    """Copied from the host back to the card."""
    compacted_bytes: int
    """Stranded memory that compaction has freed."""
    moving_ns: int
    """How long the program's GPU work was held up while pages moved."""
    shortfall_bytes: int
    """How much more of the card, or of its limit, the program needed at most to spill nothing."""


def _card_or_current(card: int | None) -> int:
    card = _arguments.card_number(card)
    return (_native.current_card() or 0) if card is None else card


def stats(card: int | None = None) -> Stats:
    """A card's account: by default the calling thread's current card, or else card 0."""
    _library.load()
    figures: dict[str, Any] = _native.stats(_card_or_current(card))
    return Stats(*(figures[field.name] for field in fields(Stats)))


def trim() -> int:
    """Gives back all free memory, the frameworks' caches too, and returns how many bytes.

    It waits a few seconds for work on the GPU, and leaves what is still in use after that. Cached
    pinned host memory goes back too, and is not counted.
    """
    if _library.settings().disabled:
        return 0
    _session.notice_frameworks()
    deadline = time.monotonic() + _library.TIMEOUT_S
    released_bytes = _caches.give_back(_library.TIMEOUT_S)
    _pinned.give_back(max(deadline - time.monotonic(), 0.01))
    return released_bytes


def fits(size: int | str, card: int | None = None) -> bool:
    """Whether `size` more would fit on the card and within the limit, once caches are emptied.

    It reserves nothing, and does not count room for spilling.
    """
    _library.load()
    text = _arguments.size_text("size", size)
    card = _card_or_current(card)
    room = _session.available_bytes(card)
    return _native.parse_size(text, _native.card_bytes(card)) <= room


def set_limit(size: int | str | None, card: int | None = None) -> None:
    """Limits what the process has on one card, or on each. A size of None lifts the limit."""
    disabled = _library.settings().disabled
    text = None if size is None else _arguments.size_text("size", size)
    card = _arguments.card_number(card)
    try:
        if not disabled:
            _native.set_limit(card, text)
            if card is None:
                _install.update_shared_limit(text)
    except _native.NoDriver:
        # A limit on every card holds where there are none.
        if card is not None:
            raise


@contextmanager
def limit(size: int | str | None, card: int | None = None) -> Iterator[None]:
    """`set_limit` for the length of a `with` block. It holds for all threads."""
    disabled = _library.settings().disabled
    text = None if size is None else _arguments.size_text("size", size)
    card = _arguments.card_number(card)
    cards = [] if disabled else range(_native.card_count()) if card is None else [card]
    before = {each: _native.stats(each)["limit_bytes"] for each in cards}
    try:
        for each in before:
            set_limit(text, each)
        yield
    finally:
        for each, limit_bytes in before.items():
            _native.set_limit(each, None if limit_bytes is None else f"{limit_bytes}B")


def load_ipython_extension(_shell: object) -> None:
    """`%load_ext ebbtide` is `install()` with its defaults."""
    _install.install()
    # Under `ebbtide run`, a framework may have been imported before there was a shell.
    if _session.is_started():
        _notebook.watch_cells()
