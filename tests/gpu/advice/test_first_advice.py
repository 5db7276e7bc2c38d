"""The out-of-memory report's first advice lets the program finish."""

import json
import sys
from pathlib import Path

import pytest

from support.needs import need_modules

pytestmark = pytest.mark.real_card

SOURCE = Path(__file__).with_name("failures.py")
# A limit, and not a ballast, so that all can run at once. The context takes about half a GiB of it.
LIMIT = "6656MiB"
ACTIONS = {
    "optimizer_state": "lighter_optimizer",
    "activations": "smaller_batch",
    "lightning_optimizer_state": "lighter_optimizer",
    "lightning_activations": "smaller_batch",
    "generation": "fewer_tokens",
    "second_upload": "delete",
    "retry": "leave_except",
    "kept_slice": "copy",
    "kept_losses": "detach",
}


@pytest.fixture
def play(real_with_wheel):
    need_modules("torch", "numba", "transformers", "accelerate", "pytorch_lightning")

    def play(*words):
        outcome = real_with_wheel.run(sys.executable, SOURCE, *words, limit=LIMIT)
        print(outcome.stderr)
        assert outcome.status == 0
        return json.loads(outcome.stdout.splitlines()[-1])

    return play


@pytest.mark.parametrize("name", ACTIONS)
def test_a_program_that_takes_the_first_advice_finishes(play, name):
    assert play("follow", name) == [ACTIONS[name]]


def test_roles_agree_with_the_tensors_and_a_dropped_model_is_a_cycle(play, record_property):
    figures = play("roles")
    for name, value in figures.items():
        record_property(name, value)
    for role, own_bytes in figures["own"].items():
        assert figures["roles"][role] == pytest.approx(own_bytes, rel=0.02), role
    assert figures["roles"]["modules"][0]["name"].startswith("model.")
    assert figures["cycle_bytes"] == pytest.approx(figures["own"]["parameters_bytes"], rel=0.02)
