"""Runs the stress program: `PYTHONPATH=tests python3 -m gpu.stress [SECONDS]`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from support.cards import Card, has_real_card
from support.processes import CONTROL_VARIABLE
from support.programs import Programs
from support.toolkit import nvcc

from .runner import stress, stress_with_moves

parser = argparse.ArgumentParser(prog="python3 -m gpu.stress", description=__doc__)
parser.add_argument("seconds", type=float, nargs="?", default=300)
parser.add_argument("--pool", choices=["auto", "all"], default="auto")
parser.add_argument("--move", action="store_true", help="keep pages moving, under --spill")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--simulate", action="store_true", help="use the simulated card")
options = parser.parse_args()
if not options.simulate and not (has_real_card() and nvcc()):
    parser.error("this needs an NVIDIA GPU and nvcc, or else --simulate")

with tempfile.TemporaryDirectory() as folder:
    os.environ[CONTROL_VARIABLE] = f"{folder}/control"
    card = Card(Programs(Path(folder)), "4GiB" if options.simulate else None)
    env = {"STRESS_SEED": options.seed}
    if options.move:
        result = stress_with_moves(card, options.seconds, env)
    else:
        result = stress(card, options.seconds, options.pool, env)
print(result)
if result.outcome.status != 0:
    sys.exit(1)
if not result.trims_bytes:
    sys.exit("no trim reached it")
if options.move and result.totals["rounds_with_moves"] < result.totals["rounds"]:
    sys.exit("pages did not move both ways in every round")
