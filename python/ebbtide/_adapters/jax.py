"""JAX has no allocator hook. The options that its backend starts with choose its allocator."""

import functools
import os
import sys
from typing import Any

from ebbtide._adapters.base import Adapter, Usage
from ebbtide._library import Settings

_ALLOCATOR, _MARKER = "XLA_PYTHON_CLIENT_ALLOCATOR", "_EBBTIDE_JAX_ALLOCATOR"
_STREAM_ORDERED = "cuda_async"
# Variables, and keys of `jax_pjrt_client_create_options`.
_FRACTIONS = (
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "memory_fraction",
    "memory_fraction_policy",
)
_SWITCHES = ("TF_FORCE_UNIFIED_MEMORY", "XLA_PYTHON_CLIENT_PREALLOCATE", "preallocate")


class JaxAdapter(Adapter):
    title = "JAX"
    versions = ((0, 5), (1, 0))
    # Whether we have given JAX the stream-ordered allocator.
    _chosen = False

    @classmethod
    def withdraw(cls) -> None:
        _take_back_our_choice()

    def attach(self, settings: Settings) -> str | None:
        bridge = sys.modules["jax._src.xla_bridge"]
        if bridge.backends_are_initialized():
            return (
                "its backend has started, so it keeps its own allocator, which gives nothing back; "
                "call install() before JAX's first use"
            )
        # It is still there in a Python that has passed over our sitecustomize.
        _take_back_our_choice()
        pooled = settings.pool != "none"
        self._choose_once_started(bridge, pooled)
        if not pooled:
            return None
        if (chosen := os.environ.get(_ALLOCATOR)) and chosen != _STREAM_ORDERED:
            return f"left alone, as {_ALLOCATOR} is {chosen}"
        if setting := _setting_for_own_allocator({}):
            return f"left alone, as {setting} is set"
        return None

    def _choose_once_started(self, bridge: Any, pooled: bool) -> None:
        """The CUDA plug-in reads the variables through this function, at JAX's first use."""
        generate = bridge.xla_client.generate_pjrt_gpu_plugin_options

        @functools.wraps(generate)
        def choosing(*args: Any, **kwargs: Any) -> Any:
            options = generate(*args, **kwargs)
            # JAX lays these over the options that we return.
            configured = bridge._options_from_jax_configs("cuda")
            self._chosen = False
            if not _setting_for_own_allocator(configured):
                options["preallocate"] = False
                if pooled and not os.environ.get(_ALLOCATOR) and "allocator" not in configured:
                    options["allocator"] = _STREAM_ORDERED
                    self._chosen = True
            return options

        bridge.xla_client.generate_pjrt_gpu_plugin_options = choosing

    def usage(self) -> dict[int, Usage]:
        found = {}
        for card, stats in self._own_statistics().items():
            live = stats["bytes_in_use"]
            held = stats.get("pool_bytes", live)
            found[card] = Usage(live, max(held - live, 0))
        return found

    def unseen_requests(self) -> int:
        return sum(stats["num_allocs"] for stats in self._own_statistics().values())

    def _own_statistics(self) -> dict[int, dict[str, int]]:
        """By card, where JAX has its own allocator."""
        # Not `jax.devices()`, which would start the backend.
        backend = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).get("cuda")
        stream_ordered = self._chosen or os.environ.get(_ALLOCATOR) == _STREAM_ORDERED
        if backend is None or stream_ordered:
            return {}
        found = {each.local_hardware_id: each.memory_stats() for each in backend.local_devices()}
        # The `platform` allocator keeps no figures.
        return {card: stats for card, stats in found.items() if stats}


def _setting_for_own_allocator(configured: dict[str, Any]) -> str | None:
    """The name of a setting of the user's that `cuda_async` would ignore, if there is one."""
    given = {name: value for name, value in (os.environ | configured).items() if value != ""}
    on = [name for name in _SWITCHES if str(given.get(name, 0)).lower() not in ("0", "false")]
    return next(iter([name for name in _FRACTIONS if name in given] + on), None)


def _take_back_our_choice() -> None:
    """A child inherits the variable with a marker. While they are equal, it is not the user's."""
    if (ours := os.environ.pop(_MARKER, None)) is not None and os.environ.get(_ALLOCATOR) == ours:
        del os.environ[_ALLOCATOR]
