"""`report --check` and `--max-peak` judge PyTorch's and CuPy's runs, and `metrics` names them."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, MIB
from support.processes import run
from support.prometheus import Metrics
from support.sites import line_of

pytestmark = pytest.mark.real_card

SOURCE = Path(__file__).with_name("budget.py")
LIBRARIES = {"torch": "PyTorch", "cupy": "CuPy"}


@pytest.fixture(params=LIBRARIES)
def framework(request, real):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"no {request.param}")
    return request.param


def play(framework, how, recording):
    """With the installed wheel's command, which brings the adapters."""
    launcher = [shutil.which("ebbtide"), "run", "--record", recording]
    outcome = run([*launcher, sys.executable, SOURCE, framework, how, EBBTIDE])
    assert outcome.status == (how == "unsound"), outcome.stderr
    return outcome


def verdict(status, recording, *options):
    outcome = run([EBBTIDE, "report", recording, *options])
    assert outcome.status == status, outcome.stdout + outcome.stderr
    return outcome.stderr


def test_a_sound_run_passes_within_its_peak(framework, tmp_path):
    play(framework, "sound", tmp_path / "r")
    verdict(0, tmp_path / "r", "--check", "--max-peak", "130MiB")
    said = verdict(1, tmp_path / "r", "--max-peak", "127MiB")
    assert f"{LIBRARIES[framework]} at {line_of(SOURCE, 'the peak')}" in said


def test_a_leak_and_a_fatal_failure_are_named(framework, tmp_path):
    library, outcome = LIBRARIES[framework], play(framework, "unsound", tmp_path / "r")
    said = verdict(1, tmp_path / "r", "--check")
    assert f"{library} at {line_of(SOURCE, 'leaks')} grows by 4.0 MiB" in said
    assert f"{line_of(SOURCE, 'runs out')} asked for 512.0 GiB" in said

    metrics = Metrics(outcome.stdout)
    assert metrics.total("process_held_bytes", library=library, state="live") == 80 * MIB
    assert metrics.total("process_failures_total") == 1
