"""GPU memory that comes back: one budget under CuPy, Numba, JAX and PyTorch.

Importing this package imports no framework and touches no GPU.

PYTEST_DONT_REWRITE: pytest would take it for part of the plug-in, and warn if it came first.
"""

from ebbtide._api import fits, limit, set_limit, stats, trim
from ebbtide._api import load_ipython_extension as load_ipython_extension
from ebbtide._install import install
from ebbtide._native import Error
from ebbtide._streaming import chunks, map, pinned_empty, reduce, to_device, to_host, upload
from ebbtide._why import mark, recover, why

__all__ = [
    "Error",
    "__version__",
    "chunks",
    "fits",
    "install",
    "limit",
    "map",
    "mark",
    "pinned_empty",
    "recover",
    "reduce",
    "set_limit",
    "stats",
    "to_device",
    "to_host",
    "trim",
    "upload",
    "why",
]

__version__ = "0.2.0"
