"""Keeps the garbage collector from running during a search."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The thread of each search that is under way.
_searches: list[int] = []
# The program's threshold for collections, while ours is in its place.
_threshold = 0


@contextmanager
def paused() -> Iterator[None]:
    """A collection would run finalizers, and in a large heap take longer than the search.

    Before Python 3.11.9, one that starts inside `sys._current_frames` can also deadlock.
    `gc.disable` will not do: the program's other threads may read or set that meanwhile.
    """
    global _threshold
    ident = threading.get_ident()
    _searches.append(ident)
    try:
        if threshold := gc.get_threshold()[0]:
            _threshold = threshold
            gc.set_threshold(0)
        yield
    finally:
        _searches.remove(ident)
        _resume()


def _resume() -> None:
    global _threshold
    if not _searches:
        threshold, _threshold = _threshold, 0
        if threshold and not gc.get_threshold()[0]:
            gc.set_threshold(threshold)


def _forget_other_threads() -> None:
    """They do not exist in the child of a fork."""
    _searches[:] = [ident for ident in _searches if ident == threading.get_ident()]
    _resume()


os.register_at_fork(after_in_child=_forget_other_threads)
