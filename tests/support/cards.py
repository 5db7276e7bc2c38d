"""Runs commands on the real card or a simulated one, with ebbtide or without."""

import functools
import os
import sys
from dataclasses import dataclass

from support import EBBTIDE
from support.processes import TIMEOUT_S, option_words, run
from support.programs import Programs

# Values of --keep. The first puts give-back inside every scenario's naps; the second rules it out.
BRIEFLY = "20ms"
FOR_EVER = "1h"

# The simulated card that most tests get, and what a context costs on it.
CARD_MIB = 4096
CONTEXT_MIB = 32
# The driver's status.
OUT_OF_MEMORY = 2

_PROBE = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value
"""


@functools.cache
def has_real_card():
    return run([sys.executable, "-c", _PROBE]).status == 0


def library_path(*folders):
    """The variable that puts these ahead of the inherited ones."""
    every = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, every))}


@dataclass
class Card:
    programs: Programs
    # The bytes of each simulated card, with commas between. None means the real card.
    simulate: str | None = None
    command: os.PathLike = EBBTIDE
    timeout_s: float = TIMEOUT_S

    def launcher(self, **options):
        """The words that go in front of a command."""
        return [self.command, "run", *option_words(**options, simulate=self.simulate), "--"]

    def _run(self, command, env):
        # Simulated cards run on busy CI machines. Time on a real one is dear, so give up sooner.
        return run(command, {"DEADLINE_S": 20 if self.simulate else 8} | env, self.timeout_s)

    def run(self, *command, env=None, **options):
        return self._run([*self.launcher(**options), *command], env or {})

    def _installed_driver(self):
        if not self.simulate:
            return {}
        folder = self.programs.simulated_driver.parent
        return library_path(folder) | {"EBBTIDE_SIM_CARDS": self.simulate}

    def run_with_driver_unloaded(self, *command, env=None, **options):
        """`--simulate` preloads its driver. This leaves it on the library path, like a real one."""
        launcher = [EBBTIDE, "run", *option_words(**options), "--"]
        return self._run([*launcher, *command], self._installed_driver() | (env or {}))

    def run_bare(self, *command, env=None):
        """Runs a command with nothing preloaded."""
        return self._run(command, self._installed_driver() | {"WITHOUT_EBBTIDE": 1} | (env or {}))

    def play(self, program, *words, keep=BRIEFLY, **options):
        """Runs a scenario of tests/programs under `ebbtide run`."""
        return self.run(self.programs.build(program), *words, keep=keep, **options)

    def play_bare(self, program, *words):
        """The same on the bare driver, which shows that it asks no more than the driver gives."""
        return self.run_bare(self.programs.build(program), *words)
