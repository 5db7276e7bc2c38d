"""A process that runs short gets what the user's others only cache."""

import pytest

from support.cards import CARD_MIB, CONTEXT_MIB, OUT_OF_MEMORY
from support.processes import eventually
from support.programs import REQUEST_KINDS

MOST = CARD_MIB * 7 // 10 // 2 * 2


@pytest.mark.parametrize("kind", REQUEST_KINDS)
def test_each_kind_of_request_gets_an_idle_neighbours_cache(house, kind):
    holder = house.tenant().holding(2, "ordered")
    assert holder("take", MOST, "ordered") and holder("drop_while_busy") == holder("finish") == 0
    assert house.tenant()("take", MOST, kind)
    assert holder("drop") == 0, "its live block is intact"


def test_a_neighbour_empties_the_drivers_own_pools_too(house):
    house.tenant(house.run(pool="none")).caching(MOST, "own_pool")
    assert house.tenant()("take", MOST, "plain")


@pytest.mark.parametrize("kind", ["ordered", "plain"])
def test_several_caches_and_its_own_add_up(house, kind):
    *_, asker = [house.tenant().caching(1200) for _ in range(3)]
    assert asker("take", 3800, kind)


def test_a_newcomer_gets_room_for_its_context(house):
    holder = house.tenant()
    assert holder("fill", 8, "ordered") > MOST
    assert house.newcomer()("enter", 0) == OUT_OF_MEMORY
    holder("drop")
    assert house.newcomer()("enter", 0) == 0


@pytest.mark.parametrize(("sees", "free"), [("process", "16.0 MiB"), ("no_driver", "0 B")])
def test_a_newcomer_that_gets_no_context_is_not_told_that_the_card_is_free(house, sees, free):
    house.tenant(house.run(pool="none")).holding(CARD_MIB - CONTEXT_MIB - 16, "plain")
    newcomer = house.newcomer(house.run() | {"NVML_SEES": sees})
    assert newcomer("enter", 0) == OUT_OF_MEMORY
    assert f"memory of its own, {free} free of 4.0 GiB" in newcomer.log.read_text()


def test_a_crowd_of_newcomers_all_get_room_at_once(house):
    holder, run = house.tenant(), house.run()
    assert holder("fill", 8, "ordered") > MOST and holder("drop") == 0
    crowd = [house.newcomer(run) for _ in range(84)]
    for newcomer in crowd:
        newcomer.tell("enter", 0)
    assert [newcomer.hear() for newcomer in crowd] == [0] * len(crowd)


def test_the_neighbours_come_before_host_memory(house):
    house.tenant().caching(MOST)
    assert house.tenant(house.run(spill="4GiB")).holding(MOST)("used_mib") >= MOST


@pytest.mark.parametrize("kind", ["ordered", "plain"])
def test_an_idle_neighbour_that_may_spill_makes_way_as_far_as_needed(house, kind):
    holder = house.tenant(house.run(spill="4GiB")).holding(MOST, "ordered")
    asker = house.tenant()
    eventually(lambda: asker("take", MOST, kind))
    left_mib = CARD_MIB - MOST - CONTEXT_MIB
    assert left_mib - 200 <= holder("used_mib") <= left_mib
    assert holder("drop") == 0, "its block is intact"


def test_a_newcomer_gets_way_made_for_its_context(house):
    house.tenant().holding(CARD_MIB - MOST - 2 * CONTEXT_MIB, "plain")
    holder = house.tenant(house.run(spill="4GiB")).holding(MOST, "ordered")
    eventually(lambda: house.newcomer()("enter", 0) == 0)
    assert holder("used_mib") < MOST


def test_a_process_under_the_same_limit_makes_way_for_a_context_at_once(house):
    run = house.run(limit="512MiB", spill="1GiB")
    holder = house.tenant(run).holding(600, "ordered")
    assert house.newcomer(run)("enter", 0) == 0
    assert holder("used_mib") <= 512 - CONTEXT_MIB and holder("drop") == 0


def test_no_way_is_made_where_it_could_not_be_enough(house):
    holder = house.tenant(house.run(spill="512MiB")).holding(MOST, "ordered")
    asker, room_mib = house.tenant(), CARD_MIB - MOST - 2 * CONTEXT_MIB
    eventually(lambda: asker("take", room_mib + 16, "plain"))
    before = holder("used_mib")
    assert not asker("take", 1000, "plain")
    assert holder("used_mib") == before


@pytest.mark.parametrize("kind", ["ordered", "plain"])
def test_a_request_that_could_never_fit_disturbs_no_one(house, kind):
    house.tenant().holding(1000, "ordered").holding(1000, "plain")
    holder, asker = house.tenant().caching(1000), house.tenant().caching(500)
    before = holder("used_mib"), asker("used_mib")
    for mib in (2500, CARD_MIB, 1 << 30):
        assert not asker("take", mib, kind)
    assert (holder("used_mib"), asker("used_mib")) == before


@pytest.mark.parametrize("kind", ["ordered", "plain"])
def test_a_refusal_by_the_limit_disturbs_no_stranger(house, kind):
    stranger, run = house.tenant().caching(1000), house.run(limit="1GiB")
    house.tenant(run).caching(800)
    asker = house.tenant(run)
    assert asker("take", 800, kind) and not asker("take", 800, kind)
    assert stranger("used_mib") > 1000


def test_only_the_card_that_is_short_is_trimmed(house):
    holder = house.tenant(card=0).caching(MOST)
    assert holder("enter", 1) == 0 and holder.caching(MOST)
    assert house.tenant(card=1)("take", MOST, "ordered")
    assert holder("used_mib") == CONTEXT_MIB
    assert holder("enter", 0) == 0 and holder("used_mib") > MOST


def test_cards_are_matched_by_uuid_and_not_by_number(house):
    same_number, same_card = house.tenant(card=0).caching(MOST), house.tenant(card=1).caching(MOST)
    asker = house.tenant(house.run() | {"EBBTIDE_SIM_VISIBLE_CARDS": "1,0"}, card=0)
    assert asker("take", MOST, "ordered")
    assert same_card("used_mib") == CONTEXT_MIB and same_number("used_mib") > MOST


def test_a_stopped_neighbour_is_passed_over_and_keeps_its_cache(house):
    stopped = house.tenant().caching(1500)
    house.tenant().caching(1500)
    stopped.stop()
    asker = house.tenant()
    assert asker("take", 2000, "ordered") and not asker("take", 1500, "ordered")
    stopped.go_on()
    assert stopped("used_mib") > 1500
    assert asker("take", 1500, "ordered")


def test_memory_that_the_gpu_still_uses_is_waited_for(house):
    holder, asker = house.tenant().holding(MOST, "ordered"), house.tenant()
    assert holder("drop_while_busy") == 0
    idle_threads = holder.threads()
    asker.tell("take", MOST, "ordered")
    eventually(lambda: holder.threads() > idle_threads)
    assert holder("used_mib") > MOST
    holder("finish")
    assert asker.hear()


@pytest.mark.parametrize("kinds", [("plain", "plain"), ("ordered", "plain"), ("ordered",) * 2])
def test_two_that_run_short_at_once_do_not_deadlock(house, kinds):
    pair = [house.tenant(), house.tenant()]
    for _ in range(10):
        for tenant in pair:
            tenant.caching(1900)
        for tenant, kind in zip(pair, kinds, strict=True):
            tenant.tell("take", 2400, kind)
        assert sorted(tenant.hear() for tenant in pair) == [False, True]
        for tenant in pair:
            tenant("drop")
