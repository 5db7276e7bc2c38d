"""The cards that tests run on, and what keeps one test from another."""

import os
import select
import signal
import subprocess

import pytest

from support import BIN, EBBTIDE, LIBRARY, MIB, SIMULATOR
from support.cards import CARD_MIB, Card, has_real_card
from support.needs import cannot_use_a_real_card
from support.processes import CONTROL_VARIABLE, TIMEOUT_S, environment
from support.programs import Programs
from support.wheel import launcher

REAL_CARD_MIB = 6144


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and the tests' children would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_control_directory(tmp_path_factory, monkeypatch):
    """A test that runs short would otherwise trim other tests' processes, and the user's."""
    monkeypatch.setenv(CONTROL_VARIABLE, str(tmp_path_factory.mktemp("control") / "d"))


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    if missing := [path.name for path in (EBBTIDE, LIBRARY, SIMULATOR) if not path.exists()]:
        pytest.exit(
            f"{BIN} lacks {missing}: run `cargo build --workspace`, or set EBBTIDE_TEST_BIN"
        )
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "programs"
    folder.mkdir(exist_ok=True)
    return Programs(folder)


@pytest.fixture(scope="session")
def ballast(programs):
    """Fills most of the real card from an unmanaged process, so that it is quick to fill."""
    with subprocess.Popen(
        [programs.build("ballast"), "leave", str(REAL_CARD_MIB)],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            assert select.select([child.stdout], [], [], TIMEOUT_S)[0], "the ballast hangs"
            assert child.stdout.readline() == "ready\n"
            yield
        finally:
            child.kill()


@pytest.fixture
def real(request, programs):
    if not has_real_card():
        cannot_use_a_real_card("no NVIDIA GPU")
    if request.node.get_closest_marker("whole_card"):
        request.getfixturevalue("ballast")
    return Card(programs)


@pytest.fixture
def real_with_wheel(real):
    """For programs that need the Python package, and import large libraries side by side."""
    return Card(real.programs, command=launcher()[0], timeout_s=150)


@pytest.fixture
def simulated(programs):
    return Card(programs, str(CARD_MIB * MIB))


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.real_card)])
def card(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def record_property(request, record_property):
    """Only a real card's figures are worth showing."""

    def record(name, value):
        if "simulated" not in request.fixturenames:
            record_property(name, value)

    return record


def pytest_terminal_summary(terminalreporter):
    """Shows what tests have passed to `record_property`."""
    reports = [r for kind in ("passed", "failed") for r in terminalreporter.stats.get(kind, [])]
    if recorded := [report for report in reports if report.user_properties]:
        terminalreporter.section("measured")
        for report in recorded:
            terminalreporter.line(report.head_line)
            for name, value in report.user_properties:
                terminalreporter.line(f"    {name}: {value}")
