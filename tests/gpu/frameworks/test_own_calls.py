"""Each framework's own memory calls keep their meaning, and tell the truth."""

import pytest

from .judgements import about, capped_cupy_alone, counted_one_gibibyte_truly
from .rig.cases import plays
from .rig.processes import POOLS, QUIET, SMALL_CARD
from .scenarios import GIB, MIB


@plays(
    QUIET["auto"].case("own_calls.count_and_empty", "cupy"),
    *(QUIET[pool].case("own_calls.count_and_empty", "torch") for pool in POOLS),
)
def test_used_and_total_bytes_are_true_and_emptying_the_cache_acts_at_once(figures):
    counted_one_gibibyte_truly(figures)


@plays(QUIET["auto"].case("own_calls.jax_statistics", needs=["jax"]))
def test_jax_statistics_follow_its_arrays(figures):
    assert figures["live_bytes"] == pytest.approx(GIB, abs=MIB)
    assert abs(figures["left_bytes"]) <= MIB
    assert figures["peak_bytes"] >= GIB


@plays(
    *(
        SMALL_CARD[pool].case("own_calls.free_memory", name)
        for pool in POOLS
        for name in ("cupy", "torch")
    )
)
def test_free_memory_is_the_drivers_figure_with_no_cache_added(figures):
    for frameworks_bytes, drivers_bytes in (figures["live"], figures["cached"]):
        assert frameworks_bytes == about(drivers_bytes)


@plays(*(SMALL_CARD[pool].case("own_calls.free_memory", "numba") for pool in POOLS))
def test_numba_which_cannot_ask_a_pool_counts_what_is_free_there(figures):
    (while_live_bytes, drivers_bytes), (once_dropped_bytes, _) = figures["live"], figures["cached"]
    assert while_live_bytes == about(drivers_bytes)
    assert once_dropped_bytes == about(drivers_bytes + GIB)


@plays(
    *(SMALL_CARD["auto"].case("own_calls.cupy_limit", o, needs=["cupy"]) for o in ("jax", "torch"))
)
def test_cupys_limit_caps_cupy_alone(figures):
    capped_cupy_alone(figures)


@plays(
    *(SMALL_CARD["auto"].case("own_calls.check_before_allocating", n) for n in ("cupy", "torch"))
)
def test_fits_counts_caches_but_not_live_arrays(figures):
    assert figures == {"beside_live": False, "beside_cached": True}


@plays(QUIET["auto"].case("own_calls.upload_chunks_on_two_streams", needs=["cupy"]))
def test_a_chunk_loop_on_two_streams_needs_no_clean_up(figures):
    assert figures["wrong"] == []
    assert figures["peak_bytes"] < figures["uploaded_bytes"] / 2
