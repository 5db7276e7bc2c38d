"""How a recording is written, whatever befalls the program or the file."""

import pytest

from support import MIB
from support.sites import report_on

from . import play, program


def recordings(path):
    return report_on(path)["recordings"]


@pytest.mark.parametrize("words", [("ends",), ("killed",), ("_exit", "many")])
def test_a_recording_is_whole_however_the_program_ends(simulated, tmp_path, words):
    play(simulated, "steps", *words, record=tmp_path / "r")
    (recording,) = recordings(tmp_path / "r")
    assert recording["cut_off"] == (words == ("killed",))
    assert recording["marks"] == 6
    assert recording["cards"][0]["end"]["live_bytes"] == 20 * MIB


@pytest.mark.parametrize(("how", "why"), [("small_files", "too large"), ("closes", "closed it")])
def test_a_recording_that_cannot_go_on_does_not_stop_the_program(simulated, tmp_path, how, why):
    (message,) = play(simulated, "steps", how, "many", record=tmp_path / "r").passed().messages
    assert why in message
    assert "goes on unrecorded" in message
    assert recordings(tmp_path / "r")[0]["cut_off"]


def test_a_full_disk_does_not_stop_the_program(simulated):
    outcome = simulated.run("env", "EBBTIDE_RECORD=/dev/full", program(simulated), "steps").passed()
    assert "No space left" in outcome.messages[0]


def test_children_and_ranks_never_overwrite_each_other_but_a_new_run_starts_afresh(
    simulated, tmp_path
):
    steps, path = f"{program(simulated)} steps", tmp_path / "r"
    ranks = f"for r in 0 1; do RANK=$r LOCAL_RANK=$r WORLD_SIZE=2 {steps} & done; wait"
    simulated.run("sh", "-c", f"{steps}; {steps}; {ranks}", record=path).passed()
    ranks = [recording["process"]["rank"] for recording in recordings(path)]
    assert sorted(ranks, key=str) == [0, 1, None, None]
    play(simulated, "steps", record=path).passed_quietly()
    assert [recording["marks"] for recording in recordings(path)] == [6]


def test_a_mark_without_a_recording_does_nothing(simulated):
    play(simulated, "steps").passed_quietly()
