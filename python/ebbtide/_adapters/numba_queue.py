"""A program that clears one of Numba's queues of frees expects its memory to leave the card."""

from collections.abc import Callable
from typing import Any


def after_clearing(queue: Any, action: Callable[[], object]) -> None:
    """Runs `action` when `clear` is called, but not when a long queue clears itself."""
    add_item, clear = queue.add_item, queue.clear
    adding = False

    def add_quietly(*args: Any, **kwargs: Any) -> None:
        nonlocal adding
        adding = True
        try:
            add_item(*args, **kwargs)
        finally:
            adding = False

    def clear_and_act() -> None:
        clear()
        if not adding and not queue.is_disabled:
            action()

    queue.add_item, queue.clear = add_quietly, clear_and_act
