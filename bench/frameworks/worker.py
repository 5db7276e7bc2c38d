"""One variant of one workload. It answers each line of its input with a line of JSON."""

import faulthandler
import gc
import json
import os
import sys
import time
from importlib import import_module
from typing import Any

from .catalogue import CONTROL, INSTALLED, STOCK, WORKLOADS
from .cores import pin_threads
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
    if variant == INSTALLED:
        import_module("ebbtide").install()
    program = WORKLOADS[name].set_up()
    for call in [program.warm_up] if program.warm_up else program.slices:
        call()
    ebbtide = None if variant in (STOCK, CONTROL) else import_module("ebbtide")

    def rest() -> None:
        # Left to itself, it would give its memory back in the middle of another worker's run.
        if ebbtide:
            ebbtide.trim()

    rest()
    pin_threads()
    # Starts the collector's counts alike in every variant.
    gc.collect()
    answer(slices=len(program.slices), units=program.units, rests=bool(program.warm_up))
    commands = {str(number): call for number, call in enumerate(program.slices)}
    commands |= {"warm": program.warm_up or rest, "rest": rest}
    for line in sys.stdin:
        faulthandler.dump_traceback_later(Worker.COMMAND_S - 2, exit=True)
        began = time.perf_counter()
        commands[line.strip()]()
        answer(time_s=time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
