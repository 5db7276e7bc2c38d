"""What a test cannot do without. It skips for want of that, unless the machine should have it."""

import importlib.util
import os
import shutil

import pytest


def lacks_a_tool(reason):
    """CI has every tool, so a skip there would hide that a test has stopped running."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI is set, but: {reason}", pytrace=False)
    pytest.skip(reason)


def need_tool(name):
    if not shutil.which(name):
        lacks_a_tool(f"no {name}")


def need_modules(*names):
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        pytest.skip(f"no {missing[0]}")


def cannot_use_a_real_card(reason):
    if os.environ.get("EBBTIDE_TEST_REAL_CARD") == "1":
        pytest.fail(f"EBBTIDE_TEST_REAL_CARD is set, but: {reason}", pytrace=False)
    pytest.skip(reason)
