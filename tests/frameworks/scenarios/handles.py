"""cuBLAS asks the driver for memory while a framework caches all of it."""

from concurrent.futures import ThreadPoolExecutor

import cupy

from . import MIB, card, share
from .libraries import load

# Less than a handle takes.
FULL_BYTES = 48 * MIB


def multiply():
    device = cupy.cuda.Device(0)
    device.use()
    # Each thread has a handle of its own. It must be what runs short, so it comes before any array.
    assert device.cublas_handle
    ones = cupy.ones((64, 64), "float32")
    return bool(((ones @ ones).get() == 64).all())


def prepare():
    assert multiply()


def create_beside_a_full_cache(name):
    library, blocks = load(name), []
    # Few blocks, since Numba empties its queue by itself at the eleventh.
    while (free_bytes := card.free_bytes()) > FULL_BYTES:
        blocks.append(library.try_take(share(0.75, free_bytes)))
        if blocks[-1] is None:
            break
    blocks.clear()

    def go_on():
        # A launch reports whatever error an earlier call has left behind on its thread.
        return multiply() and library.intact(library.take(MIB, 2), 2)

    with ThreadPoolExecutor(1) as new_thread:
        right = new_thread.submit(go_on).result() and go_on()
    return {"verdict": "works" if right else "wrong values", "free_when_full_bytes": free_bytes}
