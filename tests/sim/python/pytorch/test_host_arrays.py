"""Runs the tests that import PyTorch and JAX themselves, in a process that has each release."""

from support import ROOT
from support.junit import verdicts

TESTS = ROOT / "tests/sim/python/adapters/real_arrays.py"


def test_holders_are_found_among_real_arrays(torch, tmp_path):
    results = tmp_path / "verdicts.xml"
    arguments = [str(TESTS), "--noconftest", f"--junitxml={results}"]
    program = f"import pytest; pytest.main({arguments})"
    torch.stock(program, fresh=True, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1})
    found = verdicts(results)
    assert set(found.values()) == {"passed"}, found
