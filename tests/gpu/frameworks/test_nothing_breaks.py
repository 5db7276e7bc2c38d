"""Results, exception types and features are what they are without ebbtide."""

from itertools import permutations

from .judgements import came_back
from .rig.cases import Process, Stage, plays
from .rig.processes import COMPILER, POOLS, SMALL_CARD, for_each_pool, stock
from .scenarios import FRAMEWORKS, GIB

TORCH = ["torch"]
EARLY_FREE = for_each_pool("early free", Stage.BUSY)
EXCHANGES = for_each_pool("exchanges", Stage.BUSY)
# Once JAX has run in a process, a global capture can fail there, without ebbtide too.
GRAPHS = for_each_pool("graphs", Stage.BUSY)
WORKERS = Process("workers", Stage.BUSY)


@plays(*(SMALL_CARD[p].case("room.halve_the_batch", name) for p in POOLS for name in FRAMEWORKS))
def test_halving_the_batch_on_the_frameworks_own_error_finds_one_that_fits(figures):
    assert figures == {"refusals": 2, "intact": True}


@plays(
    *(
        process.case("early_free.drop_then", name, action, needs=["cupy"])
        for process, names in [
            (EARLY_FREE["auto"], ["cupy", "numba", "torch"]),
            (EARLY_FREE["all"], ["numba", "torch"]),
            (Process("early free in JAX", Stage.BUSY), ["jax"]),
        ]
        for name in names
        for action in ("allocate", "trim", "idle")
    )
)
def test_a_buffer_dropped_under_a_long_kernel_is_still_read_rightly(figures):
    assert figures == {"was_queued": True, "copy_right": True, "others_right": True}


@plays(
    GRAPHS["auto"].case("graphs.capture_and_replay", "cupy"),
    *(GRAPHS[pool].case("graphs.capture_and_replay", "torch") for pool in POOLS),
)
def test_graphs_survive_idle_time_during_capture_and_between_replays(figures):
    assert figures == {"right": [True, True], "bystanders_intact": True}


@plays(
    *(
        GRAPHS["auto"].case(f"graphs.replay_after_dropping_{what}", it, needs=["cupy", it])
        for what in ("the_input", "what_a_table_points_to")
        for it in ("cupy", "torch")
    )
)
def test_a_graph_still_reads_an_input_that_was_dropped_after_its_capture(figures):
    assert figures == {"right": True}


@plays(
    *(
        COMPILER[pool].case("features.compiled", mode, needs=TORCH)
        for pool in POOLS
        for mode in ("default", "reduce-overhead")
    )
)
def test_torch_compile_gives_the_eager_results(figures):
    assert all(error < 1e-5 for error in figures["errors"])


# cuDNN's probe sizes its work space by the free memory, so one case has little of that.
@plays(
    EXCHANGES["auto"].case("features.cudnn_benchmark", needs=TORCH),
    SMALL_CARD["all"].case("features.cudnn_benchmark", needs=TORCH),
)
def test_cudnn_benchmark_gives_the_processors_results(figures):
    assert all(error < 1e-2 for error in figures["errors"])


@plays(
    *(
        EXCHANGES["auto"].case("sharing.dlpack", *pair)
        for pair in permutations(["cupy", "jax", "torch"], 2)
    )
)
def test_dlpack_keeps_memory_alive_for_its_consumer(figures):
    assert figures["right"]


@plays(*(EXCHANGES[pool].case("sharing.nccl", needs=TORCH) for pool in POOLS))
def test_nccl_collectives_work_before_and_after_idle_time(figures):
    assert figures["right"]


@plays(
    *(WORKERS.case("sharing.loader", method, needs=TORCH) for method in ("fork", "spawn")),
    EXCHANGES["all"].case("sharing.loader", "fork", needs=TORCH),
)
def test_data_loader_workers_run_beside_live_memory(figures):
    assert figures["right"]


@plays(
    *(
        process.case("features.close_and_go_on", needs=["numba"], stock=stock("close", Stage.BUSY))
        for process in for_each_pool("close", Stage.BUSY).values()
    )
)
def test_closing_numbas_context_frees_its_arrays_and_the_program_goes_on(figures):
    came_back(figures, GIB)
    assert figures["verdict"] == "goes on"
