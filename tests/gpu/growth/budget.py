"""usage: budget.py torch|cupy sound|unsound COMMAND

A loop that has 128 MiB live at once. An unsound one keeps 4 MiB at each step, and then runs out of
memory, with the command's metrics as its last words.
"""

import functools
import subprocess
import sys

import ebbtide

MIB = 1 << 20

framework, how, command = sys.argv[1:]
if framework == "torch":
    import torch

    empty = functools.partial(torch.empty, dtype=torch.uint8, device="cuda")
else:
    import cupy

    empty = functools.partial(cupy.empty, dtype="uint8")

kept = []
for _ in range(20):
    ebbtide.mark("step")
    arrays = [empty(64 * MIB), empty(64 * MIB)]  # the peak
    del arrays
    if how == "unsound":
        kept.append(empty(4 * MIB))  # leaks
if how == "unsound":
    try:
        empty(512 << 30)  # runs out
    finally:
        subprocess.run([command, "metrics"], check=True)
