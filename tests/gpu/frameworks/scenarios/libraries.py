"""The four frameworks behind one interface, each through the calls that its users make."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from . import MIB

_CHECKED_WHOLE_BYTES = 64 * MIB
_loaded = {}


def is_managed():
    """`install()` sets the variable too, for child processes."""
    return "libebbtide" in os.environ.get("LD_PRELOAD", "")


def word(byte):
    return byte * 0x01010101


class Library:
    """`take(nbytes, byte)` gives an int32 array in which every byte has that value, below 128."""

    def warm_up(self):
        assert self.intact(self.take(2 * _CHECKED_WHOLE_BYTES, 1), 1)

    def intact(self, array, byte):
        """Reads only the ends of a large array, so that the check needs next to no memory."""
        whole = array.nbytes <= _CHECKED_WHOLE_BYTES
        parts = [array] if whole else [array[: MIB // 4], array[len(array) - MIB // 4 :]]
        return all(bool((self.to_host(part) == word(byte)).all()) for part in parts)

    def try_take(self, nbytes, byte=1):
        """None where the framework raises its own out-of-memory error. Any other error passes."""
        try:
            return self.take(nbytes, byte)
        except Exception as error:
            if not self.is_out_of_memory(error):
                raise
            return None

    def take_all(self, most_mib, least_mib):
        """Arrays that fill the card. Their size halves at each refusal."""
        arrays, mib = [], most_mib
        while mib >= least_mib:
            if (array := self.try_take(mib * MIB)) is None:
                mib //= 2
            else:
                arrays.append(array)
        return arrays


class Cupy(Library):
    def __init__(self):
        import cupy

        self.cupy = cupy

    def take(self, nbytes, byte=1):
        array = self.cupy.full(nbytes // 4, word(byte), np.int32)
        self.cupy.cuda.get_current_stream().synchronize()
        return array

    def to_host(self, array):
        return array.get()

    def is_out_of_memory(self, error):
        return isinstance(error, self.cupy.cuda.memory.OutOfMemoryError)

    def empty_cache(self):
        self.cupy.get_default_memory_pool().free_all_blocks()

    def free_bytes(self):
        return self.cupy.cuda.runtime.memGetInfo()[0]

    def from_dlpack(self, array):
        return self.cupy.from_dlpack(array)


class Numba(Library):
    def __init__(self):
        from numba import cuda
        from numba.cuda.cudadrv import driver

        self.cuda, self.driver = cuda, driver

    def take(self, nbytes, byte=1):
        array = self.cuda.device_array(nbytes // 4, np.int32)
        self.driver.device_memset(array, byte, nbytes)
        return array

    def to_host(self, array):
        return array.copy_to_host()

    def is_out_of_memory(self, error):
        return isinstance(error, self.driver.CudaAPIError) and int(error.code) == 2

    def empty_cache(self):
        self.cuda.synchronize()
        self.cuda.current_context().memory_manager.deallocations.clear()

    def free_bytes(self):
        return self.cuda.current_context().get_memory_info().free


class Jax(Library):
    def __init__(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        self.jax = jax
        self.patience_s = None
        assert jax.default_backend() == "gpu", "JAX has not found the GPU"

    def warm_up(self):
        # A large array would stay in the stock allocator's cache, where later cases would find it.
        assert self.intact(self.take(MIB), 1)

    def take(self, nbytes, byte=1):
        def fill():
            return self.jax.numpy.full(nbytes // 4, word(byte), np.int32).block_until_ready()

        if self.patience_s is None:
            return fill()
        with_deadline = ThreadPoolExecutor(1)
        array = with_deadline.submit(fill).result(self.patience_s)
        with_deadline.shutdown()
        return array

    def to_host(self, array):
        return np.asarray(array)

    def is_out_of_memory(self, error):
        # A call that has been compiled before raises ValueError, with or without ebbtide.
        own = isinstance(error, self.jax.errors.JaxRuntimeError | ValueError)
        return own and "RESOURCE_EXHAUSTED" in str(error)

    def empty_cache(self):
        """JAX has no such call."""

    def from_dlpack(self, array):
        return self.jax.numpy.from_dlpack(array)


class Torch(Library):
    def __init__(self):
        import torch

        self.torch = torch

    def take(self, nbytes, byte=1):
        array = self.torch.full((nbytes // 4,), word(byte), dtype=self.torch.int32, device="cuda")
        self.torch.cuda.current_stream().synchronize()
        return array

    def to_host(self, array):
        return array.cpu().numpy()

    def is_out_of_memory(self, error):
        return isinstance(error, self.torch.OutOfMemoryError)

    def empty_cache(self):
        self.torch.cuda.empty_cache()

    def free_bytes(self):
        return self.torch.cuda.mem_get_info()[0]

    def from_dlpack(self, array):
        return self.torch.from_dlpack(array)


def load(name):
    if name not in _loaded:
        _loaded[name] = {"cupy": Cupy, "numba": Numba, "jax": Jax, "torch": Torch}[name]()
    return _loaded[name]


def loaded():
    return list(_loaded.values())
