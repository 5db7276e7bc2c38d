"""One marked test's check."""

from contextlib import suppress

import pytest

from ebbtide import _arguments, _library, _native, install
from ebbtide._watch import Watch


class Check:
    """Made just before the test's body runs. A bad marker fails the test there."""

    def __init__(self, limit: pytest.Mark | None, no_leaks: pytest.Mark | None) -> None:
        self._limit = None if limit is None else _size(limit)
        self._forbids_leaks = no_leaks is not None
        if no_leaks and (no_leaks.args or no_leaks.kwargs):
            pytest.fail(f"{no_leaks.name} takes no arguments", pytrace=False)
        self._call: pytest.CallInfo[None] | None = None
        self._watch = _start_watch()

    def close(self) -> None:
        self._watch.close()

    def stop(self) -> None:
        self._watch.stop()

    def judge_peak(self, call: pytest.CallInfo[None]) -> None:
        self._call = call
        if call.excinfo is None:
            _fail(call, self._watch.blind_spot())
        if call.excinfo is None and self._limit is not None:
            _fail(call, self._watch.excess(self._limit))

    def call_to_check_for_leaks(self) -> pytest.CallInfo[None] | None:
        """The test's call, if it has passed so far, must not leak, and may have."""
        call = self._call
        is_open = call and call.excinfo is None and self._forbids_leaks
        return call if is_open and self._watch.has_live_blocks() else None

    def judge_leaks(self, call: pytest.CallInfo[None]) -> bool:
        """Fails `call` if there are any, and says whether it has."""
        _fail(call, self._watch.leaks())
        return call.excinfo is not None


def _size(marker: pytest.Mark) -> str:
    given = [*marker.args, *marker.kwargs.values()]
    problem = f'{marker.name} takes one size, as in {marker.name}("1GiB")'
    if len(given) == 1 and set(marker.kwargs) <= {"size"}:
        try:
            return _arguments.size_text(marker.name, given[0])
        except (TypeError, ValueError) as error:
            problem = str(error)
    pytest.fail(problem, pytrace=False)


def _start_watch() -> Watch:
    """With no driver there is nothing to see. If one cannot be hooked, a pass would be false."""
    install()
    if not _library.settings().disabled:
        with suppress(_native.NoDriver):
            _native.attach()
    return Watch()


def _fail(call: pytest.CallInfo[None], report: str | None) -> None:
    if report is not None:
        try:
            pytest.fail(report, pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()
