"""What a native program that runs out of memory is told."""

import signal

import pytest

from support.nvml import nvml
from support.programs import SOURCES
from support.sites import line_of

from . import SOURCE, play


@pytest.mark.parametrize("how", ["recovers", "fork"])
def test_failures_that_are_recovered_from_print_one_line_in_all(simulated, how):
    play(simulated, "runs_out", how).passed_after_a_refusal()


@pytest.mark.parametrize(
    ("how", "status"),
    [("exit", 3), ("_exit", 3), ("abort", -signal.SIGABRT), ("fault", -signal.SIGSEGV)],
)
def test_the_failure_that_ends_the_program_gets_the_report(simulated, how, status):
    env = nvml(simulated.programs, "process") | {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 3}
    outcome = play(simulated, "runs_out", how, env=env)
    assert outcome.status == status
    _, headline, live, context, ending = outcome.messages
    assert headline.startswith("ebbtide: out of memory on GPU 0 (rank 3 on ")
    assert headline.endswith("asked for 2.2 GiB, 1.8 GiB free of 4.0 GiB")
    helper = line_of(SOURCES / "common.h", "the plain request")
    assert live.split() == ["2.2", "GiB", "live", "program", helper]
    assert context.split() == ["32.0", "MiB", "context"]
    assert f"came from program at {line_of(SOURCE, 'second')}." in ending
    assert "run with --spill 3GiB" in ending


def test_the_programs_own_abort_handler_still_runs(simulated):
    outcome = play(simulated, "runs_out", "abort", "handler")
    assert outcome.status == -signal.SIGABRT
    assert outcome.messages[-1] == "the program's own handler"
    assert "Nothing more could be reclaimed" in outcome.messages[-2]
