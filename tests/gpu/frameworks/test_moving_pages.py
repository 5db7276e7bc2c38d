"""Live pages move: to compact by default, and to the host and back under `--spill`.

bench/spill times the same cases.
"""

from dataclasses import replace

import pytest

from .rig.cases import Process, Stage, Start, plays
from .rig.processes import SMALL_CARD
from .scenarios import A_FEW_PAGES_BYTES, FRAMEWORKS, GIB
from .scenarios.compaction import MIXES, PROMISED_BYTES

SPILL = "--spill 8GiB"
# `cold` gives a case more time. Host pages are slow to create.
DATA_SETS = Process("data sets", Stage.ALONE, SPILL, (Start.RUN,), cold=True)
TRAINING = replace(DATA_SETS, name="spilled training")
IDLE_SCRIPT = replace(DATA_SETS, name="making way")
IDLE_NOTEBOOK = replace(IDLE_SCRIPT, starts=(Start.INSTALL,), notebook=True)


@pytest.fixture
def figures(figures, record_property):
    record_property("figures", figures)
    return figures


def fitted_with_everything_intact(figures):
    assert figures["fits"]
    assert figures["damaged"] == []
    assert figures["spilled_bytes"] == 0
    assert figures["stranded_bytes"] <= PROMISED_BYTES * figures["live_blocks"]


@plays(
    *(
        SMALL_CARD["auto"].case("compaction.ask_beside_holes", name, "6_to_22", 85)
        for name in ("cupy", "torch")
    )
)
def test_holes_smaller_than_a_page_serve_one_large_request(figures):
    fitted_with_everything_intact(figures)
    assert figures["compacted_bytes"] > 0


@plays(
    *(
        replace(SMALL_CARD["auto"], starts=(Start.RUN,)).case(
            "compaction.ask_beside_holes", name, mix
        )
        for name in ("cupy", "torch")
        for mix in MIXES
    )
)
def test_all_but_4_mib_for_each_live_block_can_be_had(figures):
    fitted_with_everything_intact(figures)


@plays(*(DATA_SETS.case("spilling.switch_data_sets", name) for name in FRAMEWORKS))
def test_the_data_set_in_use_is_on_the_card_and_a_loop_over_both_does_not_thrash(figures):
    assert figures["right"]
    assert figures["excess_bytes"] > GIB
    assert figures["new_bytes"] <= A_FEW_PAGES_BYTES
    assert figures["old_bytes"] <= A_FEW_PAGES_BYTES
    # Thrashing would move that much in each of its six passes.
    assert figures["moved_in_loop_bytes"] <= figures["excess_bytes"]
    assert figures["left_bytes"] <= A_FEW_PAGES_BYTES


@plays(
    *(
        TRAINING.case("spilled_training.train", excess, needs=["torch", "transformers"])
        for excess in (1.15, 1.4)
    )
)
def test_training_above_the_limit_gives_the_same_losses(figures):
    assert figures["moved_bytes"] > 0
    assert figures["found"] == figures["expected"]


@plays(
    IDLE_SCRIPT.case("making_way.second_program_asks", "torch"),
    IDLE_NOTEBOOK.case("making_way.second_program_asks", "cupy"),
)
def test_an_idle_process_makes_way_and_comes_back(figures):
    assert figures["free_bytes"] < figures["asked_bytes"]
    assert figures["second_fits"]
    assert figures["spilled_bytes"] > GIB
    assert figures["right"]
    assert figures["left_bytes"] <= A_FEW_PAGES_BYTES
