"""The markers judge real PyTorch and CuPy under plain `pytest`, in one process."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.cards import has_real_card
from support.junit import verdicts
from support.needs import cannot_use_a_real_card
from support.processes import run
from support.sites import line_of

pytestmark = pytest.mark.real_card

SOURCE = Path(__file__).with_name("marked.py")
TITLES = {"torch": "PyTorch", "cupy": "CuPy"}


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    if not has_real_card():
        cannot_use_a_real_card("no NVIDIA GPU")
    if not find_spec("pytest_ebbtide"):
        cannot_use_a_real_card("the ebbtide wheel is not installed")
    folder = tmp_path_factory.mktemp("marked")
    (folder / "pytest.ini").touch()
    options = ["-c", folder / "pytest.ini", "--noconftest", "--strict-markers"]
    options += ["-p", "pytest_ebbtide", f"--junitxml={folder}/verdicts.xml"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    outcome = run([sys.executable, "-m", "pytest", *options, SOURCE], env, timeout_s=90)
    assert outcome.status in (0, 1), outcome
    return verdicts(folder / "verdicts.xml")


@pytest.fixture(params=TITLES)
def name(request):
    if not find_spec(request.param):
        pytest.skip(f"no {request.param}")
    return request.param


def test_a_frameworks_first_use_is_no_leak(played, name):
    assert played[f"test_{name}_sound"] == "passed"


def test_a_peak_over_the_limit_is_named(played, name):
    verdict = played[f"test_{name}_over"]
    assert verdict.startswith("failure: GPU 0 peaked at 128.0 MiB")
    assert re.search(rf"{TITLES[name]} +{line_of(SOURCE, f'{name} over')}", verdict)


def test_a_leak_is_named(played, name):
    verdict = played[f"test_{name}_leak"]
    assert verdict.startswith("failure: 32.0 MiB was left behind on GPU 0")
    assert re.search(rf"{TITLES[name]} +{line_of(SOURCE, f'{name} leak')} +kept by .*kept", verdict)
