"""Every byte has a name: the account, what keeps blocks alive, and the out-of-memory report."""

import re

import pytest

from .rig.cases import Process, Stage, plays
from .scenarios import FRAMEWORKS, GIB, MIB, TITLES
from .scenarios.uncaught import HELD_BYTES

# As in scenarios/why.py, which imports ebbtide and so cannot be imported everywhere.
BLOCK_BYTES = 256 * MIB
REPORT = "ebbtide: out of memory on GPU 0"
ERRORS = {
    "cupy": "OutOfMemoryError",
    "numba": "CudaAPIError",
    "jax": "JaxRuntimeError|ValueError",
    "torch": "OutOfMemoryError",
}

ASKING = Process("why", Stage.ALONE, cold=True)
ENDING = Process("uncaught", Stage.BUSY, scenario_installs=True, cold=True)
NOTEBOOK = Process("why in a notebook", Stage.BUSY, notebook=True)


def asks(name, *arguments):
    return ASKING.case(f"why.{name}", *arguments, needs=FRAMEWORKS)


def cells(name, *arguments):
    return NOTEBOOK.case(f"why_notebook.{name}", *arguments, needs=FRAMEWORKS)


@plays(asks("whole_account"))
def test_the_account_sums_to_nvmls_figure_and_has_the_users_lines(figures, record_property):
    account = figures["account"]
    record_property("account", account)
    assert account["driver_bytes"] in figures["nvml_bytes"]
    parts = ("held_bytes", "context_bytes", "unexplained_bytes")
    assert sum(account[part] for part in parts) == account["driver_bytes"]
    assert abs(account["unexplained_bytes"]) < max(0.02 * account["driver_bytes"], 64 * MIB)
    assert "cuBLAS" in figures["libraries"]
    for line, name in enumerate(reversed(FRAMEWORKS), figures["first_line"]):
        place, (holder,) = figures["lines"][TITLES[name]]
        assert (place["file"].rpartition("/")[2], place["line"]) == ("why.py", line)
        assert holder.startswith(f"local `in_{name}` in whole_account()")


@plays(*(asks("retry_fails_too", name) for name in FRAMEWORKS))
def test_a_saved_exception_is_named_with_its_frame_and_variable(figures):
    (holder,) = figures["holders"]
    assert (holder["kind"], holder["kept_bytes"]) == ("exception", GIB)
    assert re.search(r"saved in local `saved`.*`activations` in step\(\)", holder["text"])


@plays(*(asks("keep_a_slice", name) for name in ("cupy", "numba", "torch")))
def test_a_slice_is_named_with_all_that_it_keeps(figures):
    (holder,) = figures["holders"]
    assert (holder["kind"], holder["kept_bytes"]) == ("view", BLOCK_BYTES)
    assert "`head`" in holder["text"]


@plays(asks("keep_losses"))
def test_a_list_of_losses_is_named_with_what_their_graphs_keep(figures):
    (holder,) = figures["holders"]
    assert holder["kind"] == "autograd" and "`losses`" in holder["text"]
    assert holder["kept_bytes"] == pytest.approx(64 * 4 * MIB, rel=0.02)


@plays(asks("keep_many_small_losses"))
def test_more_small_blocks_than_the_account_lists_add_up(figures):
    (holder,) = figures["holders"]
    assert "`losses`" in holder["text"]
    assert holder["kept_bytes"] == figures["count"] * 512


@plays(asks("leave_a_cycle", "cupy"))
def test_a_cycle_is_named(figures):
    (holder,) = figures["holders"]
    assert holder["text"] == "a reference cycle, as `Trainer.batch`"


@plays(asks("leave_a_plan"))
def test_the_plan_cache_is_named(figures):
    (holder,) = figures["holders"]
    assert holder["kind"] == "plan_cache"
    assert holder["kept_bytes"] == pytest.approx(figures["plan_bytes"], abs=512)


@plays(asks("multiply_on_streams"))
def test_what_multiplying_leaves_is_called_work_space(figures):
    assert 0 < figures["remainder_bytes"] <= figures["work_space_bytes"]


@plays(asks("halve_the_batch"))
def test_failures_that_the_program_recovers_from_print_one_line_at_most(figures):
    assert figures["refusals"] >= len(FRAMEWORKS)
    assert len(figures["lines"]) <= 1


@plays(asks("rebind_an_upload"))
def test_the_report_names_the_variable_and_line_that_hold_the_first_upload(figures):
    traceback, _, report = figures["text"].partition(REPORT)
    assert "CudaAPIError" in traceback
    assert re.search(rf"Numba +why.py:{figures['line']} .*kept by global `.*device_arr`", report)
    assert "--spill" in report


@plays(*(ENDING.case("uncaught.end", name, needs=FRAMEWORKS) for name in FRAMEWORKS))
def test_an_uncaught_failure_gets_one_report_after_the_frameworks_own_error(figures, case):
    (name,) = case.arguments
    traceback, report = figures["text"].split(REPORT)
    assert figures["status"] == 1
    assert re.search(ERRORS[name], traceback)
    assert "asked for 512.0 GiB" in report
    assert re.search(rf"{TITLES[name]} +train.py:2 .*kept by global `held`", report)


@plays(cells("show_then_delete"))
def test_output_history_is_named_until_it_is_deleted(figures):
    entry = f"Out[{figures['number']}]"
    assert f"output history `{entry}`" in figures["before"]["text/plain"]
    assert f"output history <code>{entry}</code>" in figures["before"]["text/html"]
    assert "output history" not in figures["after"]["text/plain"]


@plays(cells("hold_one_of_each"))
def test_a_notebooks_account_has_each_frameworks_array_and_variable(figures):
    card = figures["card"]
    assert card["driver_bytes"] == pytest.approx(figures["nvml_bytes"], abs=64 * MIB)
    assert card["live_bytes"] == pytest.approx(len(FRAMEWORKS) * HELD_BYTES, abs=16 * MIB)
    assert card["held_bytes"] < card["driver_bytes"]
    kept = {(line["library"], h["text"]) for line in card["sites"] for h in line["kept_by"]}
    assert kept >= {(title, f"global `in_{name}`") for name, title in TITLES.items()}


@plays(*(cells("fail_a_cell", name) for name in FRAMEWORKS))
def test_a_failed_cell_gets_the_report_and_its_exception_is_named_afterwards(figures, case):
    assert re.fullmatch(ERRORS[case.arguments[0]], figures["error"])
    assert figures["text"].count(REPORT) == 1
    assert "asked for 512.0 GiB" in figures["text"]
    assert "local `batch` in step()" in figures["text"]
    assert re.search(r"saved in `sys.last_value`, through `batch`", figures["afterwards"])
    assert "`ebbtide.recover()`" in figures["text"]
    assert figures["freed_bytes"] >= HELD_BYTES
