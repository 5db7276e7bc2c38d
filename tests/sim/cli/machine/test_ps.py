"""`ebbtide ps`, on real processes and a stand-in for NVML."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from support import EBBTIDE, GIB, MIB
from support.cards import CONTEXT_MIB
from support.machine import advice, on_the_host, rows
from support.processes import eventually, output_of, run


@pytest.mark.parametrize("sees", ["process", "graphics", "both"])
def test_it_names_each_process_once_with_the_drivers_figures(machine, sees):
    small, large = machine.hold(64, "small"), machine.hold(512)
    env = {"NVML_SEES": sees, "NVML_RESERVED_MIB": 500}
    (card,) = machine.ps(env=env)["cards"]
    figures = [card[f"{key}_bytes"] // MIB for key in ("total", "reserved", "used", "free")]
    assert figures == [4596, 500, 640, 3456]
    listed = [(row["pid"], row["driver_bytes"] // MIB) for row in card["processes"]]
    assert listed == [(large.pid, 544), (small.pid, 96)]
    row = card["processes"][1]
    assert (row["uid"], row["state"], row["managed"]) == (os.getuid(), "running", False)
    assert row["command"][1:] == ["hold", "64", "small"] and row["age_s"] < 600

    text = machine.ebbtide("ps", env=env).stdout
    assert "GPU 0  Simulated GPU  640 MiB used of 4596 MiB, 3456 MiB free" in text
    assert f"{large.pid}  " in text and "544 MiB  running" in text


def test_it_does_not_start_the_driver(machine):
    # `cuInit` complains of this.
    env = {"EBBTIDE_SIM_FAIL": "nonsense"}
    assert machine.ebbtide("ps", env=env).stderr == ""
    assert "nonsense" in machine.ebbtide("pause", machine.hold(64).pid, status=125, env=env).stderr


def test_cards_are_matched_by_uuid_whatever_a_process_calls_them(machine):
    machine.env["EBBTIDE_SIM_CARDS"] = f"{GIB},{2 * GIB}"
    first = machine.hold(64, managed=True)
    second = machine.hold(256, managed=True, env={"EBBTIDE_SIM_VISIBLE_CARDS": "1,0"})
    cards = machine.ps(env={"CUDA_VISIBLE_DEVICES": "1"})["cards"]
    live = [[(row["pid"], row["account"]["live_bytes"]) for row in it["processes"]] for it in cards]
    assert live == [[(first.pid, 64 * MIB)], [(second.pid, 256 * MIB)]]


def test_a_stopped_process_is_flagged_and_not_asked(machine):
    holder = machine.hold(64, managed=True)
    holder.stop()
    survey = machine.json("ps")
    row = rows(survey)[holder.pid]
    assert (row["state"], row["managed"], row["account"]) == ("stopped", True, None)
    assert advice(survey, holder.pid) == [f"kill -CONT {holder.pid}"]
    assert survey["notes"] == []


def test_a_command_line_stays_text(machine):
    words = ["\x1b[2J\x1b]0;x\x07", 'it\'s "so"', "two\nlines", "\u202eevil", ""]
    holder = machine.hold(64, b"\xff\x9b", *words, "end")
    assert machine.row(holder.pid)["command"][3:] == ["\ufffd\ufffd", *words, "end"]
    text = machine.ebbtide("ps").stdout
    assert r"""\u{1b}[2J\u{1b}]0;x\u{7} 'it'\''s "so"' two\nlines \u{202e}evil '' end""" in text
    assert all(letter.isprintable() for letter in text.replace("\n", ""))


def test_without_figures_a_managed_process_gives_its_own(machine):
    plain, managed = machine.hold(64), machine.hold(256, managed=True)
    machine.use_nvml("no_figure")
    found = rows(machine.ps())
    assert (found[plain.pid]["driver_bytes"], found[plain.pid]["account"]) == (None, None)
    assert found[managed.pid]["account"]["live_bytes"] == 256 * MIB
    eventually(lambda: " ~" in machine.ebbtide("ps").stdout)


def test_without_nvml_it_shows_the_managed_and_says_what_it_lacks(machine):
    machine.use_nvml("absent")
    machine.hold(64)
    managed, stopped = machine.hold(256, managed=True), machine.hold(64, managed=True)
    stopped.stop()
    survey = machine.ps()
    (card,) = survey["cards"]
    assert (card["index"], card["total_bytes"]) == (None, 4 * GIB)
    assert [row["pid"] for row in card["processes"]] == [managed.pid]
    assert [(row["pid"], row["state"]) for row in survey["unplaced"]] == [(stopped.pid, "stopped")]
    assert "Only managed processes can be seen" in machine.ebbtide("ps").stdout


@pytest.mark.skipif(not on_the_host(), reason="in a container, such a pid is outside")
def test_a_dead_pid_with_no_fork_in_sight_is_still_shown(machine):
    holder, dead = machine.hold(64), machine.start("sleep", "60")
    dead.kill()
    survey = machine.ps(env={"NVML_PIDS": f"{holder.pid}:{dead.pid}"})
    assert (rows(survey)[dead.pid]["state"], rows(survey)[dead.pid]["kept_by"]) == ("dead", [])
    assert advice(survey, dead.pid) == ["sudo fuser -v /dev/nvidia*"]


def test_a_container_names_its_own_and_matches_no_other(machine):
    unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or run([*unshare, "true"]).status != 0:
        pytest.skip("no pid namespace can be made here")
    outsider = machine.hold(1024)
    script = Path(__file__).with_name("container.py")
    words = [EBBTIDE, machine.programs.build("holder"), outsider.pid]
    seen = json.loads(output_of([*unshare, sys.executable, script, *words], machine.env))
    plain, managed = seen["plain"], seen["managed"]

    for clash in ("with a bystander", "with a process of ours"):
        survey = seen[clash]
        found = rows(survey)
        assert survey["in_container"] and set(found) == {plain, managed}
        assert found[plain]["command"][1:] == ["hold", "64"]
        assert found[plain]["driver_bytes"] is found[managed]["driver_bytes"] is None
        assert found[managed]["account"]["live_bytes"] == 256 * MIB
        assert survey["cards"][0]["outside_bytes"] > 0
        assert [item["kind"] for item in survey["advice"]] == ["outside"]
    assert "outside this container" in seen["text"]

    # Some drivers list a container's own processes alone, by their local pids.
    survey = seen["translated"]
    assert rows(survey)[plain]["driver_bytes"] == (64 + CONTEXT_MIB) * MIB
    assert survey["cards"][0]["outside_bytes"] == (1024 + CONTEXT_MIB) * MIB

    # With the host's pids, nothing shows that a fork keeps memory.
    assert rows(seen["orphaned"])[plain]["state"] == "dead"
    assert "nothing was ended" in seen["reap"] and seen["the fork lives"]


def test_under_run_it_sees_that_runs_simulated_cards(machine):
    machine.use_nvml("absent")
    script = '"$0" hold 256 | { head -n 1; until "$1" ps | grep " ~"; do sleep 0.1; done; }'
    words = ["sh", "-c", script, machine.programs.build("holder"), EBBTIDE]
    shell = machine.start(EBBTIDE, "run", "--simulate", "1GiB", "--", *words).ready()
    assert " MiB  256 MiB " in shell.line()


NOTHING = {
    "absent": "NVML (libnvidia-ml.so.1) cannot be loaded",
    "no_driver": "the NVIDIA driver is not loaded",
    "no_card": "NVML finds no GPU",
}


@pytest.mark.parametrize("sees", NOTHING)
def test_with_no_gpu_or_no_nvml_each_command_says_so(machine, sees):
    machine.use_nvml(sees)
    for words in (["ps"], ["ps", "--json"], ["top"], ["metrics"], ["reap", "--dry-run"]):
        outcome = machine.ebbtide(*words, status=125)
        assert outcome.stdout == ""
        assert len(outcome.messages) == 1 and NOTHING[sees] in outcome.stderr
