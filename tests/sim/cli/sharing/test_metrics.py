"""`ebbtide metrics`, printed and served."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from support import MIB
from support.cards import CARD_MIB, CONTEXT_MIB
from support.nvml import nvml_and_driver
from support.processes import eventually
from support.prometheus import Metrics, exporter, prometheus, tool

ODD = b'a "b" \\c\nd} 1\x1b[2J\xff'
# As `ps` spells it, which is what Prometheus must end up with.
ODD_SHOWN = 'a "b" \\c\\nd} 1\\u{1b}[2J\ufffd'
ALLOCATES = """\
import ctypes, sys
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert driver.cuCtxSetCurrent(context) == 0
print(ctypes.CDLL(sys.argv[1]).keep_a_block(), flush=True)
input()
"""


def printed(house):
    outcome = house.ebbtide("metrics")
    assert outcome.status == 0, outcome.stderr
    return Metrics(outcome.stdout)


@pytest.fixture
def served(house, tmp_path):
    house.env["NVML_HANGS_WHILE"] = tmp_path / "hang"
    with exporter(house.command, house.env, tmp_path) as server:
        yield server


@pytest.fixture
def spiller(house):
    """It has spilled, and has been refused once."""
    tenant = house.tenant(house.run(limit="256MiB", spill="256MiB"))
    assert not tenant.holding(160).holding(160, "ordered")("take", 1024, "ordered")
    return tenant


@pytest.fixture
def oddly_named(house, programs, tmp_path):
    """Its script, and the library that has allocated, have names that are hard to quote."""
    script, library = (tmp_path / os.fsdecode(ODD + end) for end in (b".py", b".so"))
    script.write_text(ALLOCATES)
    library.write_bytes(programs.build("keeper", "-shared", "-fPIC").read_bytes())
    tenant = house.start([sys.executable, script, library, "--token=secret"], house.run())
    assert tenant.hear() == 0
    return tenant


def test_the_figures_are_each_processs_own_and_sum_to_the_drivers(house):
    first = house.tenant().caching(128).holding(3).holding(64, "ordered")
    second = house.tenant(card=1).holding(256)
    plain = house.tenant(house.env | {"WITHOUT_EBBTIDE": 1}).holding(512)
    metrics = printed(house)

    def mib(metric, **labels):
        return metrics.total(metric, **labels) / MIB

    assert mib("process_held_bytes", pid=first.pid, gpu=0, library="program", state="live") == 67
    assert mib("process_held_bytes", pid=first.pid, library="pool", state="cached") >= 64
    assert mib("process_held_bytes", pid=first.pid, library="driver", state="stranded") == 1
    assert mib("process_held_bytes", gpu=1) == mib("process_held_bytes", pid=second.pid) == 256
    for pid in (first.pid, second.pid):
        parts = [mib(f"process_{it}_bytes", pid=pid) for it in ("held", "context", "unexplained")]
        assert sum(parts) == mib("process_driver_bytes", pid=pid)
        assert metrics.total("process_up", pid=pid) == 1
        started_s = metrics.total("process_start_time_seconds", pid=pid)
        assert started_s == pytest.approx(house.directory.stat().st_mtime, abs=600)

    assert mib("process_driver_bytes", pid=plain.pid) == 512 + CONTEXT_MIB
    assert metrics.total("process_info", pid=plain.pid, command="tenant", managed="false") == 1
    assert not metrics.find("process_up", pid=plain.pid)
    assert mib("card_memory_bytes", gpu=0, state="used") == mib("process_driver_bytes", gpu=0)
    assert mib("card_memory_bytes", gpu=0) == mib("card_size_bytes", gpu=0) == CARD_MIB


def test_failures_and_moves_are_counted(house, spiller):
    quiet = house.tenant().holding(8)
    before = printed(house)
    spilled_bytes = before.total("process_spilled_bytes", pid=spiller.pid, library="program")
    assert before.total("process_held_bytes", pid=spiller.pid, state="live") == (
        320 * MIB - spilled_bytes
    )
    assert 0 < spilled_bytes <= before.total("process_moved_bytes_total", to="host")
    assert before.total("process_moved_bytes_total", to="card") == 0
    assert before.total("process_limit_bytes") == 256 * MIB
    assert before.total("process_failures_total", pid=spiller.pid) == 1

    assert not spiller("take", 2048, "plain") and spiller("drop") == 0
    after = printed(house)
    assert after.total("process_failures_total", pid=spiller.pid) == 2
    assert after.total("process_failures_total", pid=quiet.pid) == 0
    assert after.total("process_spilled_bytes") == 0 < after.total("process_peak_spilled_bytes")
    assert after.total("process_moved_bytes_total", to="card") > 0


def test_promtool_accepts_it(house, spiller, oddly_named):
    house.tenant().holding(8).stop()
    assert house.ebbtide("pause", house.tenant().holding(8).pid).status == 0
    metrics = printed(house)
    assert metrics.total("process_paused_bytes") == (8 + CONTEXT_MIB) * MIB
    assert all(letter.isprintable() for letter in metrics.text.replace("\n", ""))
    assert "secret" not in metrics.text
    command = [tool("promtool"), "check", "metrics"]
    verdict = subprocess.run(command, input=metrics.text.encode(), capture_output=True, timeout=60)
    assert (verdict.returncode, verdict.stdout, verdict.stderr) == (0, b"", b""), metrics.text


def test_prometheus_scrapes_it_and_forgets_a_process_that_has_ended(
    served, spiller, oddly_named, tmp_path
):
    with prometheus(served, tmp_path) as server:
        own = f'pid="{oddly_named.pid}"'
        live = f'ebbtide_process_held_bytes{{{own},state="live"}} > 0'
        named = f"({live}) * on (instance, pid) group_left (command) ebbtide_process_info"
        ((labels, value),) = eventually(lambda: server.query(named))
        assert (labels["library"], value) == (f"{ODD_SHOWN}.so", 4 * MIB)
        assert labels["command"].partition(" ")[2] == f"{ODD_SHOWN}.py"

        oddly_named.kill()
        others = f'ebbtide_process_failures_total{{pid="{spiller.pid}"}}'
        # A scrape that fails would make every series stale.
        ((_, failures),) = eventually(lambda: server.query(f"{others} unless on () {{{own}}}"))
        assert failures == 1


def test_a_scrape_neither_waits_for_the_gpu_nor_takes_memory_away(house, served):
    tenant = house.tenant().caching(128).holding(64, "ordered")
    assert tenant("drop_while_busy") == 0
    used_mib = tenant("used_mib")
    metrics = served.scrape()
    assert metrics.total("process_held_bytes", state="pending") == 64 * MIB
    assert tenant("used_mib") == used_mib and tenant("finish") == 0


def test_stopped_and_hung_processes_are_flagged_and_hold_up_no_other(house, served):
    sound, stopped = house.tenant().holding(8), house.tenant().holding(16)
    hung = house.tenant(house.env | {"WITHOUT_EBBTIDE": 1})
    stopped.stop()
    with socket.socket(socket.AF_UNIX) as silent:
        name = house.sockets()[0].name.partition("-")[0]
        silent.bind(f"{house.directory}/{name}-{hung.pid}.sock")
        silent.listen()
        metrics = served.scrape()
    assert [metrics.total("process_up", pid=it.pid) for it in (sound, stopped, hung)] == [1, 0, 0]
    assert metrics.total("process_held_bytes", state="live") == 8 * MIB
    assert metrics.total("process_state", pid=stopped.pid, state="stopped") == 1
    assert metrics.total("process_driver_bytes", pid=stopped.pid) == (16 + CONTEXT_MIB) * MIB
    assert f"process {hung.pid} did not answer" in served.log.read_text()

    stopped.go_on()
    sound.end()
    metrics = served.scrape()
    assert metrics.total("process_held_bytes", state="live") == 16 * MIB
    assert not metrics.find(pid=sound.pid)


def test_clients_that_never_finish_hold_up_no_other(house, served):
    house.tenant().holding(8)
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", served.port)
        slow = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(200)]
        slow[-1].sendall(b"GET /metrics HTTP/1.1\r\nHo")
        slow[-2].sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        assert served.scrape().total("process_held_bytes", state="live") == 8 * MIB
        assert slow[0].recv(1) == b"", "the oldest has been closed"


def test_a_driver_that_hangs_fails_the_scrape_and_not_the_server(served, tmp_path):
    (tmp_path / "hang").touch()
    assert served.request("/metrics")[0] == 503
    (tmp_path / "hang").unlink()
    assert served.scrape().total("card_info") == 2


def test_without_nvml_it_serves_what_managed_processes_say(house, programs, tmp_path):
    house.env |= nvml_and_driver(programs, "absent")
    with exporter(house.command, house.env, tmp_path) as server:
        assert server.scrape().series == [("nvml_up", {}, 0)]
        house.tenant().holding(8)
        assert server.scrape().total("process_held_bytes", state="live") == 8 * MIB
        assert server.log.read_text().count("Only managed processes can be seen") == 1


def test_other_requests_and_bad_addresses_are_refused(house, served):
    assert served.request("/")[0] == 404
    assert served.request("/metrics", "POST")[0] == 405
    assert served.request("/metrics?a=b", "HEAD") == (200, "")
    taken = house.ebbtide("metrics", "--listen", f":{served.port}")
    assert taken.status == 125 and f"cannot listen on 127.0.0.1:{served.port}" in taken.stderr
    wrong = house.ebbtide("metrics", "--listen", "70000")
    assert wrong.status == 2 and "write a port like" in wrong.stderr
