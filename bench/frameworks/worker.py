"""One variant of one workload. It answers each line of its input with a line of JSON."""

import faulthandler
import gc
import json
import os
import sys
import time
from importlib import import_module
from typing import Any

from .catalogue import STOCK, WORKLOADS
from .remote import Worker


def main(name: str, variant: str) -> None:
    # Frameworks print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def answer(**figures: Any) -> None:
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(figures), file=answers)

    # A little ahead of the parent's deadlines, so that a hang shows its stacks.
    faulthandler.dump_traceback_later(Worker.START_S - 5, exit=True)
    program = WORKLOADS[name].set_up()
    warm_up = program.warm_up or program.run
    warm_up()
    ebbtide = None if variant == STOCK else import_module("ebbtide")

    def rest() -> None:
        # Left to itself, it would give its memory back in the middle of another worker's run.
        if ebbtide:
            ebbtide.trim()

    rest()
    # Starts the collector's counts alike in every variant.
    gc.collect()
    answer()
    for line in sys.stdin:
        faulthandler.dump_traceback_later(Worker.COMMAND_S - 2, exit=True)
        began = time.perf_counter()
        {"warm": warm_up, "time": program.run, "rest": rest}[line.strip()]()
        answer(unit_s=(time.perf_counter() - began) / program.units)


if __name__ == "__main__":
    main(*sys.argv[1:])
