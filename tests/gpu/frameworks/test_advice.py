"""The out-of-memory report's first advice lets the program finish."""

import pytest

from .rig.cases import Process, Stage, Start, plays

ADVISED = Process("advice", Stage.ALONE, starts=(Start.RUN,), cold=True)
NEEDS = ["torch", "numba", "transformers", "accelerate"]
ACTIONS = {
    "optimizer_state": "lighter_optimizer",
    "activations": "smaller_batch",
    "generation": "fewer_tokens",
    "second_upload": "delete",
    "retry": "leave_except",
    "kept_slice": "copy",
    "kept_losses": "detach",
}


@plays(*(ADVISED.case("advice.follow", name, needs=NEEDS) for name in ACTIONS))
def test_a_program_that_takes_the_first_advice_finishes(figures, case):
    assert figures["actions"] == [ACTIONS[case.arguments[0]]]


@plays(ADVISED.case("advice.roles", needs=NEEDS))
def test_roles_agree_with_the_tensors_own_sizes(figures):
    for role, own_bytes in figures["own"].items():
        assert figures["roles"][role] == pytest.approx(own_bytes, rel=0.02), role
    assert figures["roles"]["modules"][0]["name"].startswith("model.")


@plays(ADVISED.case("advice.drop_a_model", needs=NEEDS))
def test_a_dropped_model_that_refers_to_itself_is_a_cycle(figures):
    assert figures["share"] == pytest.approx(1, rel=0.02)
