"""An idle notebook or script with live data, and a second program that needs the room."""

import shutil
import subprocess
import sys
import time

from . import IDLE_S, MIB, card, share
from .cells import run, session, warm_up
from .order import install_statement
from .spilling import OLD_ARRAY_BYTES


def prepare():
    run(install_statement())
    warm_up()
    run(f"import ebbtide; from {__package__}.spilling import DataSet")


def _ask(tenant, *words):
    print(*words, file=tenant.stdin, flush=True)
    return bool(int(tenant.stdout.readline()))


def _step():
    return run("right = data.read()", "right")


def _spilled_bytes():
    return run("pass", "ebbtide.stats().spilled_bytes")


def second_program_asks(name):
    run(f"data = DataSet({name!r}, {OLD_ARRAY_BYTES}, 0.7)")
    right = _step()
    time.sleep(IDLE_S)
    figures = {"free_bytes": card.nvml_free_bytes(session().pid), "asked_bytes": share(0.7)}
    # It would inherit the spill, and need nobody's help.
    launcher = [shutil.which("ebbtide"), "run", "--spill", "0", "--"]
    command = [*launcher, sys.executable, "-m", f"{__package__}.tenant", name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as tenant:
        figures["second_fits"] = _ask(tenant, "take", share(0.7) // MIB)
        figures["spilled_bytes"] = _spilled_bytes()
        right &= _step()
        right &= _ask(tenant, "intact")
    # A process's memory can come back a little after it has ended.
    time.sleep(1)
    right &= _step() & _step()
    figures["left_bytes"] = _spilled_bytes()
    right &= _step()
    run("del data")
    return figures | {"right": right}
