"""The pytest plug-in: the markers `limit_gpu_memory` and `no_gpu_leaks`.

Pytest loads this wherever ebbtide is installed. So it lies outside that package, which it imports
only for a marked test, and it uses no form of hook that an older pytest lacks.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from typing import TYPE_CHECKING

import pytest
from _pytest.runner import runtestprotocol

if TYPE_CHECKING:
    from pytest_ebbtide.check import Check

LIMIT, NO_LEAKS = "limit_gpu_memory", "no_gpu_leaks"

# The check of the test that is running, and the tests whose reports wait for their teardown.
_checks: dict[pytest.Item, Check] = {}
_deferred: set[pytest.Item] = set()


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        f'{LIMIT}(size): fail if the test\'s peak of GPU memory passes a size, such as "1GiB"',
        f"{NO_LEAKS}: fail if the test leaves GPU memory behind",
    ):
        config.addinivalue_line("markers", line)


def _is_marked(item: pytest.Item) -> bool:
    return any(marker.name in (LIMIT, NO_LEAKS) for marker in item.iter_markers())


def _nearest(item: pytest.Item, name: str) -> pytest.Mark | None:
    """A parameter's marker follows its function's, and a subclass's follows its base's."""
    found = list(item.iter_markers_with_node(name))
    return next((marker for node, marker in reversed(found) if node is found[0][0]), None)


def _drop_leftovers(item: pytest.Item) -> None:
    """After the teardown, pytest still has the fixtures' values and the test's `self`."""
    if getattr(item, "cls", None) is not None:
        vars(item).pop("_instance", None)
        vars(item).pop("_obj", None)
    if arguments := getattr(item, "funcargs", None):
        arguments.clear()


def pytest_collection_finish(session: pytest.Session) -> None:
    """This comes before any test, since a JAX backend that has started keeps its allocator."""
    if not session.config.option.collectonly and any(map(_is_marked, session.items)):
        import ebbtide

        # Each marked test meets the error again, and fails with it.
        with suppress(ebbtide.Error):
            ebbtide.install()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, None]:
    check = None
    if _is_marked(item):
        from pytest_ebbtide.check import Check

        check = Check(_nearest(item, LIMIT), item.get_closest_marker(NO_LEAKS))
    yield
    if check is not None:
        check.close()
        # Not sooner, since each subtest makes a report of its own meanwhile.
        _checks[item] = check


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """The failure becomes the call's own, so that `xfail` and other plug-ins treat it as any."""
    if (check := _checks.get(item)) and call.when == "call":
        check.judge_peak(call)
    # Another plug-in runs this test, or a fixture has only just marked it. Its call is reported.
    elif check and call.when == "teardown" and item not in _deferred:
        if call.excinfo is None and check.call_to_check_for_leaks():
            _drop_leftovers(item)
            check.judge_leaks(call)
        _checks.pop(item).stop()


def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    """What a test has put into its fixtures goes with them, so its report waits until they have."""
    if item.get_closest_marker(NO_LEAKS) is None:
        return None
    hooks = item.ihook
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    _deferred.add(item)
    try:
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
    finally:
        _deferred.remove(item)
    if check := _checks.pop(item, None):
        # The traceback of a failed teardown keeps its fixtures alive.
        if reports[-1].passed and (call := check.call_to_check_for_leaks()):
            _drop_leftovers(item)
            if check.judge_leaks(call):
                reports[1] = hooks.pytest_runtest_makereport(item=item, call=call)
        check.stop()
    for report in reports:
        hooks.pytest_runtest_logreport(report=report)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
