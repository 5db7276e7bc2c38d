"""Programs under `--spill` whose live data does not fit a small card."""

import functools

import numpy as np

from . import MIB, share
from .libraries import load, word
from .order import order

# The two data sets are told apart by the size of their arrays.
OLD_ARRAY_BYTES, NEW_ARRAY_BYTES = 256 * MIB, 240 * MIB
PASSES = 3


@functools.cache
def _numba_kernel():
    # numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 has removed.
    vars(np).setdefault("row_stack", np.vstack)
    cuda = load("numba").cuda

    @cuda.jit
    def find_another(values, expected, found):
        for index in range(cuda.grid(1), values.size, cuda.gridsize(1)):
            if values[index] != expected:
                found[0] = 1

    return find_another


def is_uniform(name, array, byte):
    """Reads all of it with the framework's own kernels."""
    if name != "numba":
        return int(array.min()) == word(byte) == int(array.max())
    found = load(name).take(4, 0)
    _numba_kernel()[1024, 256](array, word(byte), found)
    return not found.copy_to_host()[0]


class DataSet:
    def __init__(self, name, array_bytes, fraction, first_byte=1):
        self._name, self._array_bytes = name, array_bytes
        bytes_ = range(first_byte, first_byte + share(fraction) // array_bytes)
        self._arrays = {byte: load(name).take(array_bytes, byte) for byte in bytes_}

    def read(self):
        """Whether every value is right."""
        return all(is_uniform(self._name, array, byte) for byte, array in self._arrays.items())

    def spilled_bytes(self):
        import ebbtide

        blocks = ebbtide.why()["cards"][0]["blocks"]
        own = [block for block in blocks if block["size_bytes"] == self._array_bytes]
        assert len(own) == len(self._arrays), blocks
        return sum(block["spilled_bytes"] for block in own)


def prepare():
    """Compiling takes seconds, and loading a kernel takes memory."""
    for name in order()["frameworks"]:
        for nbytes in (OLD_ARRAY_BYTES, NEW_ARRAY_BYTES):
            assert is_uniform(name, load(name).take(nbytes), 1)


def switch_data_sets(name):
    import ebbtide

    def read(*sets):
        return all([each.read() for _ in range(PASSES) for each in sets])

    old = DataSet(name, OLD_ARRAY_BYTES, 0.7)
    new = DataSet(name, NEW_ARRAY_BYTES, 0.7, first_byte=64)
    right = read(new)
    figures = {"excess_bytes": ebbtide.stats().spilled_bytes, "new_bytes": new.spilled_bytes()}
    right &= read(old)
    figures["old_bytes"] = old.spilled_bytes()
    right &= read(old, new)
    moved_bytes = ebbtide.stats().moved_out_bytes
    right &= read(old, new)
    figures["moved_in_loop_bytes"] = ebbtide.stats().moved_out_bytes - moved_bytes
    del old
    right &= read(new)
    return figures | {"left_bytes": ebbtide.stats().spilled_bytes, "right": right}
