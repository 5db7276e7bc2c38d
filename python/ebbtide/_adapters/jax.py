"""JAX has no allocator hook. Two variables, read as its backend starts, are all there is to set."""

import os
import sys

from ebbtide._adapters.base import Adapter
from ebbtide._adapters.variables import Marked
from ebbtide._library import Settings

_ALLOCATOR = Marked("XLA_PYTHON_CLIENT_ALLOCATOR", "_EBBTIDE_JAX_ALLOCATOR")
_STREAM_ORDERED = "cuda_async"


class JaxAdapter(Adapter):
    title = "JAX"
    versions = ((0, 5), (1, 0))

    @classmethod
    def withdraw(cls) -> None:
        _ALLOCATOR.take_back()

    def attach(self, settings: Settings) -> str | None:
        if settings.hooked:
            # `ebbtide run` has set them.
            return None
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge is not None and bridge.backends_are_initialized():
            return "too late, as its backend has started; call install() before JAX's first use"
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if settings.pool == "none":
            _ALLOCATOR.take_back()
            return None
        _ALLOCATOR.set_default(_STREAM_ORDERED)
        if (chosen := os.environ[_ALLOCATOR.name]) != _STREAM_ORDERED:
            return f"left alone, as {_ALLOCATOR.name} is {chosen}"
        return None
