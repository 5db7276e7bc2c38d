"""JAX holds what its arrays need, by the driver's own figure."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from support import MIB

pytestmark = [pytest.mark.real_card, pytest.mark.whole_card]


def test_reassigning_an_array_holds_one_arrays_worth_and_deleting_it_none(real, record_property):
    for module in ("jax", "pynvml"):
        if not importlib.util.find_spec(module):
            pytest.skip(f"no {module}")
    outcome = real.run(sys.executable, Path(__file__).with_name("jax_reassign.py"))
    assert outcome.status == 0, outcome.stderr
    report = json.loads(outcome.stdout.splitlines()[-1])

    record_property("baseline", f"{report['baseline_bytes'] / MIB:.0f} MiB ({report['figure']})")
    for number, step in enumerate(report["steps"], 1):
        held = f"{step['held_bytes'] / MIB:.0f} MiB after {step['after_s']:.2f} s"
        record_property(f"step {number}", held)

    assert report["platform"] == "gpu", outcome.stderr
    assert len(report["steps"]) == 6
    for step in report["steps"]:
        assert abs(step["held_bytes"] - step["expected_bytes"]) <= 32 * MIB
        assert step["after_s"] <= 2
    assert not [line for line in outcome.messages if line.startswith("ebbtide")]
