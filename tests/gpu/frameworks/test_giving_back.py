"""What a quiet program has dropped leaves the card, by the driver's own figure."""

from .judgements import about, came_back, held_one_array_then_none, refused_the_second_upload
from .rig.cases import Process, Stage, plays
from .rig.processes import NUMBA_POOLS, POOLS, QUIET, QUIET_NUMBA, SMALL_CARD
from .scenarios import A_FEW_PAGES_BYTES, GIB, MIB, PROMISED_S

NUMBA = ["numba"]


@plays(*(QUIET_NUMBA[p].case("uploads.drop_and_upload_another", needs=NUMBA) for p in NUMBA_POOLS))
def test_a_dropped_numba_upload_is_gone_within_two_seconds(figures):
    came_back(figures, figures["asked_bytes"])
    assert figures["intact"]


@plays(
    *(
        QUIET_NUMBA[pool].case("uploads.drop_and_upload_another", queue, needs=NUMBA)
        for pool in NUMBA_POOLS
        for queue in ("context", "manager")
    )
)
def test_a_dropped_numba_upload_is_gone_at_once_when_deallocations_are_cleared(figures):
    came_back(figures, figures["asked_bytes"])
    assert figures["intact"]


@plays(
    *(QUIET_NUMBA[p].case("uploads.drop_with_cleanup_deferred", needs=NUMBA) for p in NUMBA_POOLS)
)
def test_numba_gives_nothing_back_while_cleanup_is_deferred(figures):
    assert figures["deferred_bytes"] == about(GIB)
    assert figures["left_bytes"] <= A_FEW_PAGES_BYTES


@plays(QUIET_NUMBA["auto"].case("uploads.run_ahead", needs=NUMBA))
def test_a_numba_loop_that_runs_ahead_of_the_gpu_holds_little_more_than_is_live(figures):
    assert figures["most_bytes"] <= 2 * 64 * MIB + 128 * MIB + A_FEW_PAGES_BYTES
    assert figures["intact"]


@plays(*(SMALL_CARD[pool].case("uploads.rebind", needs=NUMBA) for pool in POOLS))
def test_two_live_uploads_that_exceed_the_card_raise_numbas_error_and_keep_the_first(figures):
    refused_the_second_upload(figures)


@plays(Process("spill", Stage.ALONE, "--spill 4GiB").case("uploads.rebind", needs=NUMBA))
def test_two_live_uploads_that_exceed_the_card_run_with_spill(figures):
    assert not figures["refused"]
    assert figures["spilled_bytes"] > 0
    assert figures["intact"]


@plays(Process("quiet JAX", Stage.CALM).case("quiet.reassign", needs=["jax"]))
def test_reassigning_a_jax_array_holds_one_arrays_worth_and_deleting_it_none(figures):
    held_one_array_then_none(figures)


@plays(
    *(QUIET[pool].case("quiet.drop", "torch") for pool in POOLS),
    *(QUIET_NUMBA[pool].case("quiet.drop", "numba") for pool in NUMBA_POOLS),
    QUIET["auto"].case("quiet.drop", "cupy"),
    Process("quiet", Stage.CALM, "--pool none").case("quiet.drop", "cupy"),
)
def test_a_frameworks_cache_goes_back_within_two_seconds(figures):
    came_back(figures, GIB)


@plays(
    *(
        Process(f"child by {how}", stage).case("children.drop_in_each", how, within_s, *names)
        for how, names in [("exec", ["torch", "cupy", "numba"]), ("spawn", ["cupy", "numba"])]
        for stage, within_s in [(Stage.CALM, PROMISED_S), (Stage.BUSY, 10)]
    )
)
def test_child_processes_give_back_too(case, figures):
    """While other processes start, the driver alone can take the whole 10 s."""
    assert set(figures) == set(case.needs)
    for each in figures.values():
        came_back(each, GIB)
