"""Variants of one workload. It answers each line of its input with a line of JSON."""

import faulthandler
import gc
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from . import torch_workloads
from .catalogue import IN_ONE_PROCESS, INSTALLED, MANAGED, POOL, POOL_TURNS, WORKLOADS
from .cores import pin_threads
from .program import Program
from .remote import FIGURES, FIRST_RUN, REST, START_S, WARM_UP, timeout_s


def _switch_to(variant: str) -> None:
    if variant in IN_ONE_PROCESS:
        IN_ONE_PROCESS[variant]()


def _rest(variant: str) -> None:
    # Left to itself, it would give its memory back in the middle of another worker's run.
    if variant in MANAGED:
        import_module("ebbtide").trim()


def _first_run(variant: str, program: Program) -> None:
    for call in [program.warm_up] if program.warm_up else program.slices:
        call()
    _rest(variant)
    pin_threads()
    # A full collection takes longer than a slice, and would fall on one variant by chance.
    gc.collect()
    gc.freeze()


def _commands(variant: str, program: Program) -> dict[str, Callable[[], object]]:
    return {str(number): call for number, call in enumerate(program.slices)} | {
        FIRST_RUN: partial(_first_run, variant, program),
        WARM_UP: program.warm_up or partial(_rest, variant),
        REST: partial(_rest, variant),
    }


def _check_allocator(variant: str) -> None:
    """Figures of the wrong allocator would look plausible."""
    _switch_to(variant)
    if variant in MANAGED:
        wanted = variant == POOL or variant not in POOL_TURNS
        if torch_workloads.tensors_are_pooled() != wanted:
            sys.exit(f"{variant}: tensors are {'not ' * wanted}in the pool")


def main(name: str, *variants: str) -> None:
    # Frameworks print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def answer(**figures: Any) -> None:
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(figures), file=answers)

    # A little ahead of the parent's deadlines, so that a hang shows its stacks.
    faulthandler.dump_traceback_later(START_S - 5, exit=True)
    if INSTALLED in variants:
        import_module("ebbtide").install()
    workload, commands = WORKLOADS[name], {}
    for variant in variants:
        program = workload.set_up()
        commands[variant] = _commands(variant, program)
    if workload.uses_torch:
        for variant in variants:
            _check_allocator(variant)
    answer(slices=len(program.slices), units=program.units, rests=bool(program.warm_up))

    for variant, command in map(json.loads, sys.stdin):
        faulthandler.dump_traceback_later(timeout_s(command) - 2, exit=True)
        if command == FIGURES:
            answer(**torch_workloads.memory_figures())
            continue
        _switch_to(variant)
        began = time.perf_counter()
        commands[variant][command]()
        answer(time_s=time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
