"""RAPIDS shares the one pool, unless the user has chosen a resource."""

from .rig.cases import Process, Stage, plays
from .scenarios import MIB

RAPIDS = Process("RMM", Stage.ALONE)


@plays(RAPIDS.case("rapids.take_turns", needs=["rmm", "torch"]))
def test_what_rmm_frees_pytorch_can_have_and_the_reverse(figures):
    assert figures["free_beside_first_bytes"] < figures["asked_bytes"]
    assert figures["largest"] == ["RMM", None, figures["asked_bytes"]]
    assert figures["pooled"]
    assert figures["refused_beside_the_tensor"]
    assert figures["torch_intact"] and figures["rmm_intact"]


@plays(RAPIDS.case("rapids.cupy_as_under_cudf", needs=["rmm", "cupy", "torch"]))
def test_cupy_with_rmms_allocator_is_pooled(figures):
    assert figures == {"intact": True, "largest": ["RMM", None, 256 * MIB], "pooled": True}


@plays(RAPIDS.case("rapids.choose_a_pool", needs=["rmm"]))
def test_a_pool_that_the_user_chooses_stays_with_the_driver(figures):
    assert figures["largest"] == ["RMM", "RMM's own pool", 512 * MIB]
    assert figures["forwarded_bytes"] >= 512 * MIB
    assert figures["intact"]
