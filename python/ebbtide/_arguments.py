"""Checks what callers of the public functions pass."""

import operator
from typing import SupportsIndex

from ebbtide import _native

POOL_MODES = ("auto", "all", "none")


def _is_integer(value: object) -> bool:
    return isinstance(value, SupportsIndex) and not isinstance(value, bool)


def size_text(name: str, size: int | str) -> str:
    """A valid size, in the form that the library takes."""
    if _is_integer(size) and not isinstance(size, str):
        size = str(operator.index(size))
    if not isinstance(size, str):
        raise TypeError(
            f'{name} must be a whole number of bytes, or text like "8GiB" or "50%", not {size!r}'
        )
    try:
        _native.parse_size(size, 0)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return size


def card_number(card: int | None) -> int | None:
    if card is None:
        return None
    if not _is_integer(card):
        raise TypeError(f"card must be a GPU's number or None, not {card!r}")
    card = operator.index(card)
    if card < 0:
        raise ValueError(f"card must not be negative, but is {card}")
    if card >= (count := _native.card_count()):
        raise ValueError(f"there is no GPU {card}: this process sees {count}, numbered from 0")
    return card


def pool_mode(pool: str) -> str:
    if pool not in POOL_MODES:
        kind = ValueError if isinstance(pool, str) else TypeError
        raise kind(f'pool must be "auto", "all" or "none", not {pool!r}')
    return pool
