"""`--spill`: past the card or the limit, the coldest pooled pages go to the host."""

import pytest

from support.cards import FOR_EVER

pytestmark = pytest.mark.whole_card


@pytest.fixture(
    params=[
        pytest.param("2GiB", id="past_the_limit"),
        pytest.param(None, id="past_the_card"),
    ]
)
def play(request, card):
    def play(*words, spill="512MiB", **options):
        return card.play("spill", *words, limit=request.param, spill=spill, **options).passed()

    return play


def notices(outcome):
    said = [line for line in outcome.messages if line.startswith("ebbtide: ")]
    return [line for line in said if "out of memory" not in line and "program needed" not in line]


@pytest.mark.parametrize("kind", ["ordered", "plain"])
def test_spilled_blocks_keep_their_data_and_are_counted_and_announced_once(play, kind):
    notice, summary = play("data_and_statistics", kind).messages
    assert "host memory" in notice and "program needed" in summary


def test_no_more_than_the_size_given_spills(play):
    assert len(notices(play("cap", keep=FOR_EVER))) == 1


def test_a_block_may_be_as_large_as_what_the_card_has_free(play):
    play("as_large_as_the_card")


def test_the_new_block_gets_the_card_and_the_old_one_the_host(play):
    play("the_old_block_goes")


@pytest.mark.parametrize("kind", ["plain", "page"])
def test_pooled_blocks_make_room_for_what_the_driver_serves(play, kind):
    play("forwarded", kind, pool="auto")


def test_a_graphs_pool_gets_host_pages_during_its_capture(play):
    play("in_a_capture")


@pytest.mark.parametrize("scenario", ["a_copy_node_is_updated", "a_captured_copy_is_updated"])
def test_a_graphs_copy_can_be_pointed_at_blocks_on_the_host(play, scenario):
    play(scenario)


def test_nothing_spills_while_freed_memory_would_do(play):
    play("freed_memory_is_used_first", keep=FOR_EVER).passed_quietly()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("ordered", {"spill": None}), ("plain", {"pool": "auto"}), ("page", {})],
    ids=["off_by_default", "not_pooled", "the_programs_own_pages"],
)
def test_only_pooled_blocks_spill_and_only_when_asked(play, kind, options):
    assert notices(play("refused", kind, **options)) == []
