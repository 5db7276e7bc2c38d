"""What the hooks do for pages that move: the launch gate, pins, pointer queries and naming."""

import re

import pytest

from support import SIMULATOR
from support.cards import FOR_EVER
from support.hook_table import gated
from support.processes import output_of


@pytest.fixture
def play(simulated):
    return lambda *words: simulated.play(
        "gate", *words, keep=FOR_EVER, limit="192MiB", spill="1GiB"
    )


def test_every_gated_call_waits_for_a_move(play):
    names = gated() & set(output_of(["nm", "-D", "--defined-only", SIMULATOR]).split())
    assert {"cuLaunchKernel_ptsz", "cuMemsetD8_v2", "cuPointerGetAttribute"} < names
    play("calls_wait_for_a_move", *names).passed()


def test_a_call_that_the_table_lacks_waits_for_a_move_and_stops_all_others(play):
    play("calls_wait_for_a_move", "cuMemsetD64Async").passed()
    outcome = play("an_unknown_call_stops_moves").passed()
    assert "cuMemsetD64Async, which this release does not know" in outcome.messages[0]


def test_no_launch_of_many_threads_runs_into_a_move(play):
    play("threads_launch_while_pages_move").passed()


def test_one_that_skips_the_gate_is_caught(play):
    outcome = play("threads_launch_while_pages_move", "ungated")
    assert outcome.status == 99 and re.search(r"expected read_word|got 700 and 0", outcome.stderr)


@pytest.mark.parametrize("event", ["a_fork_during_a_move", "an_exit_during_a_move_that_hangs"])
def test_a_closed_gate_holds_up_neither_a_fork_nor_exit(play, event):
    play(event).passed()


def test_a_page_on_the_host_is_called_device_memory(play):
    play("queries_hide_the_host").passed()


@pytest.mark.parametrize("call", ["buffer_id", "sync_memops", "ipc", "dma_buf", "nccl", "ordinary"])
def test_only_a_block_that_may_be_registered_is_pinned(play, programs, call):
    play("pins", call, programs.build("nccl", "-shared", "-fPIC", name="libnccl.so.2")).passed()


@pytest.mark.parametrize("call", ["arguments", "structure", "buffer", "memset", "copy", "download"])
def test_a_call_brings_back_the_block_that_it_names(play, call):
    play("a_call_brings_its_block_back", call).passed()


@pytest.mark.parametrize("kind", ["arguments", "built", "changed"])
def test_so_does_a_graph(play, kind):
    play("so_does_a_graph", kind).passed()


@pytest.mark.parametrize("history", ["roomy", "short", "captured"])
def test_weights_displace_their_optimisers_state_at_a_graphs_second_launch(play, history):
    play("weights_displace_their_state", history).passed()


def test_nothing_moves_in_a_capture(play):
    play("nothing_moves_in_a_capture").passed()
