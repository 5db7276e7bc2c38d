"""One adapter for each framework. None imports its framework: each is handed the module."""

from ebbtide._adapters.base import Adapter
from ebbtide._adapters.cupy import CupyAdapter
from ebbtide._adapters.jax import JaxAdapter
from ebbtide._adapters.numba import NumbaAdapter
from ebbtide._adapters.rmm import RmmAdapter
from ebbtide._adapters.torch import TorchAdapter

__all__ = ["ADAPTERS", "Adapter"]

# By the module whose import attaches them, as in `_imports.FRAMEWORKS`.
ADAPTERS: dict[str, type[Adapter]] = {
    "cupy": CupyAdapter,
    "numba.cuda": NumbaAdapter,
    "jax": JaxAdapter,
    "torch": TorchAdapter,
    "rmm": RmmAdapter,
}
