"""How a test says what to play, and in which process."""

import enum
from dataclasses import dataclass, replace

import pytest

from ..scenarios import FRAMEWORKS


class Stage(enum.IntEnum):
    """When a process may go. All of them import and warm up beforehand."""

    # At once, and to the end of the time in which the card is shared.
    LONG = enum.auto()
    # At once: it is judged by its results, or by figures that have no deadline.
    BUSY = enum.auto()
    # When the others have made their contexts, which stalls the driver: it has deadlines to meet.
    CALM = enum.auto()
    # One at a time, on a card that has been made small.
    ALONE = enum.auto()


TIMEOUTS_S = {Stage.LONG: 90, Stage.BUSY: 70, Stage.CALM: 25, Stage.ALONE: 15}


class Start(enum.Enum):
    """How ebbtide gets into a process. The value is in each test's id, for `-k`."""

    RUN = "by_run"
    # Before any framework is imported.
    INSTALL = "by_install"
    # After the frameworks have used the GPU.
    LATE_INSTALL = "by_late_install"
    # It does not. This is for comparison.
    STOCK = "stock"


@dataclass(frozen=True)
class Process:
    """Cases that name equal processes are played in one, in the order of their tests."""

    name: str
    stage: Stage
    # The options of `ebbtide run`. `install()` gets the same.
    options: str = "--pool auto"
    # `plays` makes a process for each.
    starts: tuple = (Start.RUN, Start.INSTALL)
    # Its frameworks live in a kernel that it starts. The scenario then calls `install()` there.
    notebook: bool = False
    # The scenario says when and where `install()` is called.
    scenario_installs: bool = False
    # Its cases load the frameworks by themselves, or leave that to processes that they start.
    cold: bool = False

    @property
    def start(self):
        (start,) = self.starts
        return start

    @property
    def label(self):
        words = [self.start.value, *["notebook"] * self.notebook, self.options]
        return f"{self.name} ({', '.join(filter(None, words))})"

    @property
    def timeout_s(self):
        """For each case."""
        # A cell has a deadline of its own, and then its kernel's threads are described.
        return TIMEOUTS_S[self.stage] * (2 if self.cold else 1) + 10 * self.notebook

    def case(self, scenario, *arguments, needs=(), stock=None):
        """Frameworks among the arguments are needed too.

        It is played in `stock` too, with `--with-stock` or for a test that uses `stock_figures`.
        """
        needed = tuple(name for name in FRAMEWORKS if name in (*arguments, *needs))
        needed += tuple(name for name in needs if name not in FRAMEWORKS)
        twin = stock and Case(stock, scenario, arguments, needed)
        return Case(self, scenario, arguments, needed, twin)


@dataclass(frozen=True)
class Case:
    process: Process
    scenario: str
    arguments: tuple
    needs: tuple
    stock: "Case | None" = None

    @property
    def label(self):
        return f"{self.scenario}({', '.join(map(str, self.arguments))})"

    @property
    def test_id(self):
        process = self.process
        words = [process.start.value, *["notebook"] * process.notebook, *self.arguments]
        return "-".join(map(str, [*words, process.options.split()[1]]))


def plays(*cases, named=False):
    """Makes a test of each case and start. Its `figures` fixture is what the scenario returned.

    With `named`, each id has the scenario's name.
    """
    started = [
        replace(case, process=replace(case.process, starts=(start,)))
        for case in cases
        for start in case.process.starts
    ]
    ids = [f"{case.scenario.partition('.')[2]}-" * named + case.test_id for case in started]
    return pytest.mark.parametrize("case", started, ids=ids)
