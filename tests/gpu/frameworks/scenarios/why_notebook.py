"""A notebook that asks why. Its kernel is under `ebbtide run` if this process is."""

from . import FRAMEWORKS, card
from .cells import WARM_UP_S, run, session
from .order import order
from .uncaught import ALLOCATIONS, ASKED_BYTES, HELD_BYTES


def _take(name, nbytes):
    return ALLOCATIONS[name][1].format(n=nbytes)


def prepare():
    if order()["start"] == "INSTALL":
        run("%load_ext ebbtide")
    lines = [f"{ALLOCATIONS[name][0]}; {_take(name, 1024)}" for name in reversed(FRAMEWORKS)]
    run("\n".join([*lines, "import ebbtide"]), timeout_s=WARM_UP_S)


def show_then_delete():
    show = session().show
    number = show(f"shown = {_take('cupy', HELD_BYTES)}; shown[:] = 1\nshown")["number"]
    show("del shown")
    before = show("ebbtide.why()")["data"]
    show(f"%xdel _{number}")
    return {"number": number, "before": before, "after": show("ebbtide.why()")["data"]}


def hold_one_of_each():
    session().show("\n".join(f"in_{name} = {_take(name, HELD_BYTES)}" for name in FRAMEWORKS))
    try:
        # Nothing is left to go back between the two readings.
        session().show("ebbtide.trim(); account = ebbtide.why(); print(account)")
        account = run("import json", "json.loads(json.dumps(account))")
        return {"card": account["cards"][0], "nvml_bytes": card.process_bytes(session().pid)}
    finally:
        session().show("; ".join(f"in_{name} = None" for name in FRAMEWORKS))


def fail_a_cell(name):
    show = session().show
    failed = show(
        "def step():\n"
        f"    batch = {_take(name, HELD_BYTES)}\n"
        f"    return {_take(name, ASKED_BYTES)}\n"
        "step()",
        timeout_s=14,
    )
    afterwards = show("ebbtide.why()")["data"]["text/plain"]
    return {
        "error": failed["error"],
        "text": failed["stderr"],
        "afterwards": afterwards,
        "freed_bytes": run("recovery = ebbtide.recover()", "recovery['freed_bytes']"),
    }
