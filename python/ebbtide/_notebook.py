"""Gives memory back at the end of each IPython cell."""

import sys

from ebbtide import _caches, _library
from ebbtide._messages import say_once

# The prompt waits this long for work that the cell has left running. What is missed then goes back
# after a later cell, or from the background where there are hooks.
_PATIENCE_S = 2.0
_HOOKED_PATIENCE_S = 0.02
_DEFAULT_KEEP_S = 1.0


def watch_cells() -> None:
    settings = _library.settings()
    if settings.hooked and settings.keep_s > _DEFAULT_KEEP_S:
        return
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell is not None and (shell := get_shell()) is not None:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(_result: object = None) -> None:
    try:
        _caches.give_back(_HOOKED_PATIENCE_S if _library.settings().hooked else _PATIENCE_S)
    except Exception as error:
        say_once(f"could not give memory back after a cell: {error!r}")
