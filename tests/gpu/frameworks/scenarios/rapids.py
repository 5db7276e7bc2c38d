"""RMM with its default resource, beside PyTorch on a small card."""

import ctypes

from . import MIB, card, share
from .libraries import load
from .pooling import leaves_the_pool


def _buffer(nbytes, byte):
    import rmm

    buffer = rmm.DeviceBuffer(size=nbytes)
    card.call("cuMemsetD8_v2", ctypes.c_uint64(buffer.ptr), byte, ctypes.c_size_t(nbytes))
    return buffer


def _last_byte(buffer):
    byte, address = ctypes.c_uint8(), ctypes.c_uint64(buffer.ptr + buffer.size - 1)
    card.call("cuMemcpyDtoH_v2", ctypes.byref(byte), address, ctypes.c_size_t(1))
    return byte.value


def _libraries():
    import ebbtide

    lines = ebbtide.why()["cards"][0]["sites"]
    return [[line["library"], line["purpose"], line["live_bytes"]] for line in lines]


def prepare():
    _buffer(MIB, 1)


def take_turns():
    torch, nbytes = load("torch"), share(0.7)
    buffers = [_buffer(nbytes, 1)]
    figures = {"asked_bytes": nbytes, "free_beside_first_bytes": card.free_bytes()}
    figures["largest"] = _libraries()[0]
    figures["pooled"] = leaves_the_pool(nbytes, buffers.clear)
    tensor = torch.take(nbytes, 2)
    figures["torch_intact"] = torch.intact(tensor, 2)
    try:
        _buffer(nbytes, 3)
        figures["refused_beside_the_tensor"] = False
    except MemoryError:
        figures["refused_beside_the_tensor"] = True
    del tensor
    return figures | {"rmm_intact": _last_byte(_buffer(nbytes, 3)) == 3}


def cupy_as_under_cudf():
    """Importing cuDF gives CuPy this allocator."""
    from rmm.allocators.cupy import rmm_cupy_allocator

    cupy = load("cupy")
    with cupy.cupy.cuda.using_allocator(rmm_cupy_allocator):
        arrays = [cupy.take(256 * MIB, 4)]
    figures = {"intact": cupy.intact(arrays[0], 4), "largest": _libraries()[0]}
    return figures | {"pooled": leaves_the_pool(256 * MIB, arrays.clear)}


def choose_a_pool():
    import rmm

    import ebbtide

    before_bytes = ebbtide.stats().forwarded_bytes
    rmm.reinitialize(pool_allocator=True, initial_pool_size=512 * MIB)
    try:
        return {
            "intact": _last_byte(_buffer(64 * MIB, 5)) == 5,
            "largest": _libraries()[0],
            "forwarded_bytes": ebbtide.stats().forwarded_bytes - before_bytes,
        }
    finally:
        rmm.reinitialize()
