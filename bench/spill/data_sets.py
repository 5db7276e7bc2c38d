"""Passes over CuPy arrays, where only one of two data sets fits."""

import subprocess
import sys
import time
from functools import cache, partial
from importlib import import_module
from typing import Any

from .timing import GIB, Step, median_ms, print_row, timed

CARD_BYTES = 12 * GIB
PASSES = 6

# It takes all but 30% of a card of the given size, which the notebook is then too large for.
_SECOND_PROGRAM = """
import cupy, sys, time
card_bytes = int(sys.argv[1])
ballast = cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - int(0.3 * card_bytes), "uint8")
began = time.perf_counter()
data = cupy.empty(int(0.7 * card_bytes), "uint8")
print(f"The second program had its memory after {time.perf_counter() - began:.2f} s.")
"""


@cache
def _cupy() -> Any:
    return import_module("cupy")


def _data_set(nbytes: float, arrays: int) -> list[Any]:
    return [_cupy().zeros(int(nbytes) // arrays // 4, "float32") for _ in range(arrays)]


def _add_one(data: list[Any]) -> None:
    for array in data:
        array += 1
    _cupy().cuda.Device().synchronize()


def _passes(data: list[Any]) -> list[Step]:
    _cupy().cuda.Device().synchronize()
    return timed(partial(_add_one, data), PASSES)


def _check(data: list[Any], passes: int) -> None:
    if not all(float(array.min()) == passes == float(array.max()) for array in data):
        sys.exit("the data has changed")


def _fixed_placement_ms(nbytes: float, host_bytes: int, arrays: int) -> float:
    """A pass over so much data, of which a part stays in mapped host memory."""
    cuda = _cupy().cuda
    address = cuda.runtime.hostAlloc(host_bytes, cuda.runtime.hostAllocMapped)
    memory = cuda.MemoryPointer(cuda.UnownedMemory(address, host_bytes, None, 0), 0)
    on_host = _cupy().ndarray((host_bytes // 4,), "float32", memory)
    time_ms = median_ms(_passes([*_data_set(nbytes - host_bytes, arrays), on_host]))
    cuda.runtime.freeHost(address)
    return time_ms


def switch(shares: tuple[float, float], arrays: int) -> None:
    """An old data set stays alive beside a new one. Each is that share of the limit."""
    ebbtide, sizes = import_module("ebbtide"), [share * CARD_BYTES for share in shares]
    old_ms, new_ms = (median_ms(_passes(_data_set(nbytes, arrays))) for nbytes in sizes)
    # What cannot be on the card, however well it is used.
    excess_bytes = int(sum(sizes)) + ebbtide.stats().context_bytes - CARD_BYTES
    fixed_ms = _fixed_placement_ms(sum(sizes), excess_bytes, 2 * arrays)
    ebbtide.set_limit(CARD_BYTES)
    title = "{:.0%} and {:.0%}".format(*shares)
    old, new = (_data_set(nbytes, arrays) for nbytes in sizes)
    print_row(f"{title}: the new set", new_ms, _passes(new), 2, 1.1, max)
    print_row(f"{title}: back to the old set", old_ms, _passes(old), 3, 1.1, max)
    print_row(f"{title}: both, against fixed placement", fixed_ms, _passes(old + new), 3, 1.2)
    _check(old + new, 2 * PASSES)


def make_way() -> None:
    data = _data_set(0.7 * CARD_BYTES, 16)
    full_speed_ms = median_ms(_passes(data))
    time.sleep(1.5)
    launcher = ["ebbtide", "run", "--spill", "0", "--"]
    command = [*launcher, sys.executable, "-c", _SECOND_PROGRAM, str(CARD_BYTES)]
    subprocess.run(command, stdout=sys.stderr, check=True)
    if not import_module("ebbtide").stats().spilled_bytes:
        sys.exit("the notebook did not have to make way")
    # A process's memory can come back a little after it has ended.
    time.sleep(1)
    print_row("A notebook that has made way", full_speed_ms, _passes(data), 3, 1.1, max)
    _check(data, 2 * PASSES)
