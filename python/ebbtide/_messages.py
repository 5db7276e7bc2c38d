"""Lines for the user. They are not Python warnings, which a program may have made fatal."""

import sys
from contextlib import suppress

_said: set[str] = set()


def say(message: str) -> None:
    # Standard error may be closed, or None.
    with suppress(Exception):
        sys.stderr.write(f"ebbtide: {message}\n")


def say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        say(message)
