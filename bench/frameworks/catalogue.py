"""What is measured, in which variants, and against which target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import array_workloads, switches, torch_workloads
from .program import Program


def _turns(switch: Callable[[bool], None], off: str, on: str) -> dict[str, Callable[[], None]]:
    return {name: partial(switch, name == on) for name in (off, on, f"{off} again")}


STOCK = "stock"
# Stock a second time, which shows how much of a ratio is noise.
CONTROL = "stock again"
EXPANDABLE = "expandable segments"
RUN = "`ebbtide run`"
RECORDING = "`ebbtide run --record`"
INSTALLED = "`install()`"
# Each three of these take turns in one process under `ebbtide run`. The values switch to them.
POOL, GATE, SPILL = "pool", "launch hooks and gate", "`--spill`"
POOL_TURNS = _turns(switches.pool_tensors, "native allocator", POOL)
GATE_TURNS = _turns(switches.hook_launches, "no launch hooks", GATE)
SPILL_TURNS = _turns(switches.allow_spill, "no `--spill`", SPILL)
IN_ONE_PROCESS = POOL_TURNS | GATE_TURNS | SPILL_TURNS
MANAGED = (RUN, RECORDING, INSTALLED, *IN_ONE_PROCESS)

# For the programs with varying shapes: the geometric mean of peak live ÷ peak held, and what each
# may hold as a multiple of what expandable segments hold.
LEAST_LIVE_SHARE = 0.95
MOST_HELD_RATIO = 1.02


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    set_up: Callable[[], Program]
    # The first is what the others are compared with.
    variants: tuple[str, ...]
    # For how long the variants take turns.
    seconds: float = 5
    # Two processes of one Python program differ by a few percent. So it is done again with new
    # ones: `starts` times, for `teams` teams that start together and are timed one after another.
    starts: int = 1
    teams: int = 1
    # The most that its time may be, as a multiple of the first variant's.
    target: float = 1.02
    # The most that it may hold beyond what the first variant holds.
    most_extra_bytes: int | None = None
    # Its shapes vary, and it is judged by its memory too.
    varies: bool = False
    # For how long the processes idle before each slice.
    idle_s: float = 0

    def target_of(self, variant: str) -> float | None:
        if variant == RECORDING:
            return 1.05
        return self.target if variant in (RUN, INSTALLED, POOL, GATE, SPILL) else None

    @property
    def uses_torch(self) -> bool:
        return self.set_up.__module__ == torch_workloads.__name__


def _varying(set_up: Callable[[], Program], title: str) -> Workload:
    return Workload(set_up.__name__, title, set_up, (STOCK, EXPANDABLE, RUN), 8, varies=True)


def _host_bound(set_up: Callable[[], Program], title: str) -> tuple[Workload, Workload]:
    name, together = set_up.__name__, tuple(POOL_TURNS)
    return (
        Workload(
            f"{name}_in_one_process", f"{title}, one process", set_up, together, 10, target=0.98
        ),
        Workload(name, title, set_up, (STOCK, RUN), 2, teams=5, target=1),
    )


# A group's processes are on the card at the same time, and must fit one of 80 GB.
GROUPS = {
    "shapes": (
        _varying(torch_workloads.gpt2_train, "GPT-2 training"),
        _varying(torch_workloads.image_model, "ResNet-50 training"),
        _varying(torch_workloads.graph_network, "Graph attention training"),
        _varying(torch_workloads.four_streams, "BERT on four streams in turn"),
        _varying(torch_workloads.four_streams_at_once, "BERT on four streams at once"),
        _varying(torch_workloads.encoder_decoder, "T5 training"),
    ),
    "host-bound": (
        *_host_bound(torch_workloads.generate, "GPT-2 token generation"),
        *_host_bound(torch_workloads.short_steps, "GPT-2 training step of 2×128"),
        Workload(
            "numba_kernels",
            "Numba kernel loop",
            array_workloads.numba_kernels,
            (STOCK, RUN),
            1,
            teams=2,
            target=0.5,
            most_extra_bytes=256 << 20,
        ),
        Workload(
            "request",
            "GPT-2 request after 2 idle seconds",
            torch_workloads.request,
            (STOCK, RUN),
            22,
            target=1.1,
            idle_s=2,
        ),
    ),
    "with-room": (
        Workload(
            "gate", "GPT-2 token", torch_workloads.generate, tuple(GATE_TURNS), 40, target=1.003
        ),
        Workload(
            "spill", "GPT-2 token", torch_workloads.generate, tuple(SPILL_TURNS), 15, target=1.01
        ),
    ),
    "end-to-end": (
        Workload(
            "cupy_allocate",
            "CuPy allocate + delete",
            array_workloads.cupy_allocate,
            (STOCK, RUN, INSTALLED),
            3,
            target=1.25,
        ),
        Workload(
            "numba_allocate",
            "Numba allocate + delete",
            array_workloads.numba_allocate,
            (STOCK, RUN, INSTALLED),
            1,
            target=1 / 3,
        ),
        Workload(
            "cupy_signal",
            "CuPy FFT and sort, varying shapes",
            array_workloads.cupy_signal,
            (STOCK, RUN, INSTALLED, CONTROL),
            2,
            starts=5,
        ),
        Workload(
            "jax_train",
            "JAX jitted training step",
            array_workloads.jax_train,
            (STOCK, RUN, INSTALLED, CONTROL),
            3,
            starts=3,
            teams=2,
        ),
        Workload(
            "short_steps_recorded",
            "GPT-2 training step of 2×128",
            torch_workloads.short_steps,
            (STOCK, RECORDING, INSTALLED, CONTROL),
            5,
            starts=5,
        ),
        Workload(
            "slow_steps",
            "PyTorch training, steps of seconds",
            torch_workloads.slow_steps,
            (STOCK, RUN),
            0,
        ),
    ),
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
