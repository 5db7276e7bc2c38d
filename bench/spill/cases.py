"""Plays the case that its argument names, and prints rows of the table."""

import faulthandler
import sys
from collections.abc import Callable
from functools import partial

from . import data_sets, training

TIMEOUT_S = 75

CASES: dict[str, Callable[[], None]] = {
    "two_uploads": partial(data_sets.switch, (0.45, 0.55), arrays=1),
    "two_sets": partial(data_sets.switch, (0.7, 0.7), arrays=16),
    "notebook": data_sets.make_way,
    "gpt2": training.gpt2_medium,
    "adam_state": partial(training.fine_tune, 2048, 14, batch=(1, 256)),
    "activations": partial(training.fine_tune, 1024, 12, batch=(16, 1024)),
    "jax": training.jax_network,
}

if __name__ == "__main__":
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
    CASES[sys.argv[1]]()
