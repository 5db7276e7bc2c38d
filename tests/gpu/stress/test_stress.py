"""Short forms of the stress program, and proof that it notices what it is there to notice."""

import re

import pytest

from .runner import stress, stress_with_moves

# A kernel that finds its block unmapped gives CUDA_ERROR_ILLEGAL_ADDRESS.
CORRUPTION = re.compile(r"wrong value at 0x|but got 700 and 0")


@pytest.mark.parametrize("pool", ["auto", "all", pytest.param(None, id="bare")])
def test_no_wrong_value_no_hang_and_no_growth(card, pool, record_property):
    result = stress(card, 1 if card.simulate else 12, pool)
    print(result)
    result.outcome.passed()
    totals = result.totals
    assert all(
        totals[name] for name in ("blocks", "streams", "long_kernels", "captures", "handovers")
    )
    if not card.simulate:
        assert totals["plain_blocks"] and (totals["trimmed_bytes"] or pool is None)
        record_property("totals", totals)


@pytest.mark.parametrize("fence", ["cuEventRecord", "cuCtxRecordEvent"])
def test_it_catches_a_fence_removed_on_purpose(card, fence, record_property):
    # It ends at the first wrong value, so the time is only an upper bound.
    result = stress(card, 40, env={"STRESS_DROP": fence})
    assert result.outcome.status != 0, str(result)
    assert CORRUPTION.search(result.outcome.stderr), str(result)
    if not card.simulate:
        record_property("caught", result.outcome.messages[-1])


def test_it_catches_events_leaked_on_purpose(simulated):
    result = stress(simulated, 0.5, env={"STRESS_DROP": "cuEventDestroy_v2"})
    assert result.outcome.status != 0, str(result)
    assert "growth in events" in result.outcome.stderr, str(result)


def test_nothing_goes_wrong_while_pages_move(card, record_property):
    result = stress_with_moves(card, 1 if card.simulate else 12)
    print(result)
    result.outcome.passed()
    done = ("captures", "replays", "rewrites", "loans", "spins", "moved_back_bytes")
    assert all(result.totals[name] for name in done)
    record_property("totals", result.totals)


def test_it_catches_a_launch_that_skips_the_gate_while_pages_move(card, record_property):
    result = stress_with_moves(card, 40, env={"STRESS_SKIP_GATE": 1})
    assert result.outcome.status != 0, str(result)
    assert CORRUPTION.search(result.outcome.stderr), str(result)
    record_property("caught", result.outcome.messages[-1])
