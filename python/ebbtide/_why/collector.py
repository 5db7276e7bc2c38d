"""Keeps the garbage collector from running during a search."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Whether a search has turned the collector off.
_is_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """A collection would run finalizers, and in a large heap take longer than the search.

    Before Python 3.11.9, one that starts inside `sys._current_frames` can also deadlock.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# The searching thread does not exist in a child that another thread forks meanwhile.
os.register_at_fork(after_in_child=_resume)
