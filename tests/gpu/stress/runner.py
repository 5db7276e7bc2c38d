"""Builds the stress program, and runs it while `ebbtide trim` keeps interrupting."""

import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from support import EBBTIDE, MIB
from support.control import forcing_moves
from support.nvml import nvml
from support.processes import CONTROL_VARIABLE, Outcome, run
from support.toolkit import nvcc

HERE = Path(__file__).parent
# Above the program's own deadline for a hang, which says what each thread was doing.
GRACE_S = 90


@dataclass
class Run:
    outcome: Outcome
    # What each trim from outside has released.
    trims_bytes: list

    @property
    def totals(self):
        line = re.search(r"^total: (.*)", self.outcome.stdout, re.MULTILINE)
        pairs = (word.split("=") for word in line[1].split()) if line else ()
        outside = {"trims": len(self.trims_bytes), "trimmed_bytes": sum(self.trims_bytes)}
        return {name: int(figure) for name, figure in pairs} | outside

    def __str__(self):
        outcome = self.outcome
        return f"{outcome.stdout}{outcome.stderr}status {outcome.status}, {self.totals}"


def kernels(card):
    """The program's argument that names its kernels, or none on the simulated card."""
    if card.simulate:
        return []
    command = [nvcc(), "-fatbin", "-arch=native", "-lineinfo", HERE / "kernels.cu"]
    return [card.programs.compile("stress.fatbin", command)]


def _program(programs, tapped):
    if not tapped:
        return programs.build(HERE / "stress", name="stress_untapped")
    shared = ("-shared", "-fPIC", "-Wl,--no-as-needed")
    tap = programs.build(HERE / "tap", *shared, name="stress_tap.so")
    # A tail call leaves `dlopen` its true caller, whose search path it uses.
    flags = ("-foptimize-sibling-calls", "-rdynamic", f'-DTAP_PATH="{tap}"')
    return programs.build(HERE / "stress", *flags, name="stress")


def _trim():
    """Reaches only the processes of the control directory, which the caller has made its own."""
    outcome = run([EBBTIDE, "trim", "--json"])
    rows = json.loads(outcome.stdout or "{}").get("processes", [])
    return [row["released_bytes"] for row in rows if not row["error"]]


def stress(card, seconds, pool="auto", env=None, tool=None):
    """A `pool` of None is the bare driver. A `tool` wraps the driver, so it gets no tap."""
    command = [_program(card.programs, tapped=not tool), "churn", seconds, *kernels(card)]
    if pool is None:
        return Run(card.run_bare(*command, env=env), [])
    launcher = card.launcher(pool=pool, keep="50ms", limit="288MiB" if card.simulate else "1792MiB")
    command = [*launcher, *tool, *command, "under_a_tool"] if tool else [*launcher, *command]
    return _run_while_trimming(command, env, seconds)


def stress_with_moves(card, seconds, env=None):
    """More is live than fits, and pages are also forced off the card from outside."""
    command = [_program(card.programs, tapped=True), "move", seconds, *kernels(card)]
    # The limit has the context of a second process in it, which only NVML tells from the first's.
    limit_mib = 224 if card.simulate else 2560
    env = (env or {}) | (nvml(card.programs, "process") if card.simulate else {})
    launcher = card.launcher(keep="50ms", limit=f"{limit_mib}MiB", spill=f"{4 * limit_mib}MiB")
    with forcing_moves(os.environ[CONTROL_VARIABLE], limit_mib * MIB // 2, pause_s=0.1):
        return _run_while_trimming([*launcher, *command], env, seconds)


def _run_while_trimming(command, env, seconds):
    trims_bytes = []
    with ThreadPoolExecutor(1) as background:
        running = background.submit(run, command, env, seconds + GRACE_S)
        while not wait([running], timeout=random.uniform(0.05, 0.5)).done:
            trims_bytes += _trim()
    return Run(running.result(), trims_bytes)
