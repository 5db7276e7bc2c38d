"""A child process that never imports ebbtide. It has made its contexts when its case begins."""

import faulthandler
import multiprocessing
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from . import MIB, PROMISED_S, quiet
from .libraries import load
from .order import order

# A hung child prints its stacks this long before its case's deadline ends the parent.
DEADLINE_MARGIN_S = 5

# By how it was started: its pipe, a function that waits for its status, and its time limit.
_children = {}


def _drop_in_each(parent, names):
    for name in names:
        load(name).take(MIB)
    parent.send("ready")
    within_s, timeout_s = parent.recv()
    faulthandler.dump_traceback_later(timeout_s, exit=True)
    figures = {}
    for name in names:
        # What is still going back must not count in the next one's baseline.
        time.sleep(PROMISED_S)
        figures[name] = quiet.drop(name, within_s)
    parent.send(figures)


def _spawn(parent, names):
    child = multiprocessing.get_context("spawn").Process(
        target=_drop_in_each, args=(parent, names), daemon=True
    )
    child.start()

    def wait():
        child.join()
        return child.exitcode

    return wait


def _exec(parent, names):
    command = [sys.executable, "-m", __name__, str(parent.fileno()), *names]
    return subprocess.Popen(command, pass_fds=[parent.fileno()]).wait


def prepare():
    for case in order()["cases"]:
        how, _, *names = case["arguments"]
        child, parent = multiprocessing.Pipe()
        with parent:
            wait = {"spawn": _spawn, "exec": _exec}[how](parent, names)
        child.recv()
        _children[how] = child, wait, case["timeout_s"] - DEADLINE_MARGIN_S


def drop_in_each(how, within_s, *_names):
    child, wait, timeout_s = _children[how]
    child.send((within_s, timeout_s))
    figures, status = child.recv(), wait()
    assert status == 0, f"the child ended with status {status}"
    return figures


if __name__ == "__main__":
    _drop_in_each(Connection(int(sys.argv[1])), sys.argv[2:])
