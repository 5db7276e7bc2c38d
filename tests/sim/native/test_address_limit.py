"""Batch systems set `ulimit -v`. A real driver needs many addresses, so most here is simulated."""

import pytest

from support import GIB
from support.cards import Card

# glibc takes 64 MiB of addresses for each thread that allocates, up to a bound that varies.
FEW_ARENAS = {"MALLOC_ARENA_MAX": 2}


def limited(card, limit_gib, *words):
    script = f'ulimit -v {limit_gib << 20} && exec "$@"'
    return "sh", "-c", script, "sh", card.programs.build("few_addresses"), *words


def play(card, limit_gib, *words, **options):
    return card.run(*limited(card, limit_gib, *words), env=FEW_ARENAS, **options)


@pytest.mark.parametrize("limit_gib", [2, 4, 5, 32, 200])
def test_the_pool_serves_and_leaves_the_program_addresses(simulated, limit_gib):
    play(simulated, limit_gib, "one_card").passed_quietly()


def test_the_pool_reserves_no_addresses_ahead_of_need_on_any_driver(card):
    # On a large card, one reservation would take half of this.
    play(card, 1024, "one_card").passed_quietly()


@pytest.mark.parametrize("limit_gib", [8, 300])
def test_each_of_two_cards_has_a_pool(programs, limit_gib):
    play(Card(programs, f"{4 * GIB},{4 * GIB}"), limit_gib, "two_cards").passed_quietly()


@pytest.mark.parametrize("limit_gib", [12, 300])
def test_blocks_still_spill(programs, limit_gib):
    outcome = play(Card(programs, str(GIB)), limit_gib, "spill", spill="512MiB")
    notice, _summary = outcome.passed().messages
    assert "blocks spill to host memory" in notice


@pytest.mark.parametrize("limit_gib", [12, 100_000])
def test_stranded_memory_is_compacted_whether_or_not_addresses_are_scarce(programs, limit_gib):
    play(Card(programs, str(GIB)), limit_gib, "compaction").passed_quietly()


def test_free_pages_give_up_their_addresses_where_they_cannot_move(simulated):
    play(simulated, 4, "among_holes").passed_quietly()


def test_the_driver_serves_what_the_pool_has_no_addresses_for(simulated):
    (message,) = play(simulated, 4, "beside_a_stranger").passed().messages
    assert "ulimit -v" in message and "the driver serves" in message


@pytest.mark.parametrize("kind", ["ordered", "plain"])
def test_a_failure_for_want_of_addresses_names_the_limit(simulated, kind):
    assert "ulimit -v" in play(simulated, 3, "more_than_the_limit", kind).passed().messages[0]


@pytest.mark.parametrize("when", ["first", "after_a_small_one", "plain"])
def test_a_block_that_fits_without_ebbtide_fits_with_it(simulated, when):
    words = "most_of_the_limit", when
    simulated.run_bare(*limited(simulated, 4, *words), env=FEW_ARENAS).passed_quietly()
    play(simulated, 4, *words).passed_quietly()
