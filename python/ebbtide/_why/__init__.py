"""Who holds the memory, and what keeps it alive.

Every program that imports a framework imports this, so the search is loaded only when it is used.
"""

import sys
from typing import TYPE_CHECKING

from ebbtide import _library, _native

if TYPE_CHECKING:
    from ebbtide._why.display import Account
    from ebbtide._why.recovery import Recovery


def why() -> "Account":
    """The process's account: who allocated what, and what keeps it alive.

    The result is a `dict` with the keys of `ebbtide why --json`. It prints as text, and shows as a
    table in Jupyter. A call whose result is thrown away prints it.
    """
    from ebbtide._why import account, display

    result = display.Account(account.take(account.TIMEOUT_S))
    if display.is_discarded(sys._getframe().f_back):
        print(result)
    return result


def recover() -> "Recovery":
    """Drops the saved exception's frames, collects garbage and trims.

    The result is a `dict` that says what was freed, and what still holds the most. A call whose
    result is thrown away prints it. The exception can no longer be debugged afterwards.
    """
    from ebbtide._why import display, recovery

    result = recovery.recover()
    if display.is_discarded(sys._getframe().f_back):
        print(result)
    return result


def mark(label: str) -> None:
    """Marks this moment in the recording, so that `ebbtide report` can show what grew since."""
    if not isinstance(label, str):
        raise TypeError(f"label must be text, not {label!r}")
    if not _library.settings().disabled:
        _native.mark(label.encode(errors="backslashreplace").decode())
