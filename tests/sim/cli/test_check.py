"""`report --check` after real runs on the simulated card."""

import pytest

from support import EBBTIDE
from support.cards import FOR_EVER
from support.processes import run
from support.programs import SOURCES
from support.sites import line_of

SOUND = "{} runs_out"
LEAKS = "{} steps"
RUNS_OUT = "{} runs_out exit"


@pytest.fixture
def checked(simulated, tmp_path):
    def check(script, *options):
        program, recording = simulated.programs.build("ledger", "-O0"), tmp_path / "run.ebbtide"
        simulated.run(
            "sh", "-c", script.replace("{}", str(program)), keep=FOR_EVER, record=recording
        )
        return run([EBBTIDE, "report", recording, *options])

    return check


def test_a_program_that_recovers_passes_unless_its_peak_is_too_high(checked):
    assert checked(SOUND, "--check", "--max-peak", "90%").status == 0
    outcome = checked(SOUND, "--check", "--max-peak", "2GiB")
    assert outcome.status == 1 and "over the --max-peak of 2.0 GiB" in outcome.stderr


def test_a_failure_that_ends_the_program_is_named(checked):
    outcome = checked(RUNS_OUT, "--check")
    assert outcome.status == 1
    assert f"{line_of(SOURCES / 'ledger.c', 'second')} asked for" in outcome.stderr


def test_a_few_more_requests_are_no_recovery_if_the_program_then_fails(checked):
    assert checked(f"{SOUND} gives_up", "--check").status == 1


def test_a_leak_in_a_later_process_fails_the_run_but_not_its_peak(checked):
    outcome = checked(f"{SOUND}; {LEAKS}", "--check")
    assert outcome.status == 1 and "grows by 4.0 MiB from each mark" in outcome.stderr
    assert checked(LEAKS, "--max-peak", "1GiB").status == 0


def test_a_killed_program_fails_or_is_incomplete(checked):
    assert checked(f"{LEAKS} killed", "--check").status == 1
    assert checked(f"{LEAKS} killed", "--max-peak", "1GiB").status == 3


def test_a_run_that_never_used_the_gpu_does_not_inherit_a_verdict(checked):
    assert checked(SOUND, "--check").status == 0
    outcome = checked("true", "--check")
    assert outcome.status == 2 and "has not used a GPU" in outcome.stderr
