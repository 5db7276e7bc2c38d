"""A stand-in for CuPy: its allocator hook and default pool. `cuda.alloc` is its only array."""

import os
import sys
from types import SimpleNamespace

from cupy import cuda

__version__ = os.environ.get("STANDIN_VERSION", "14.2.0")
plans = []
sys.modules["cupy.fft._cache"] = SimpleNamespace(clear_plan_cache=plans.clear)

_default_memory_pool = cuda.MemoryPool()
cuda.set_allocator(_default_memory_pool.malloc)


def get_default_memory_pool():
    return _default_memory_pool
