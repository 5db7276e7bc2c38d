"""GPU memory that comes back: one budget under CuPy, Numba, JAX and PyTorch.

Importing this package imports no framework and touches no GPU.
"""

from ebbtide._api import fits, limit, set_limit, stats, trim
from ebbtide._install import install
from ebbtide._native import Error

__all__ = ["Error", "__version__", "fits", "install", "limit", "set_limit", "stats", "trim"]

__version__ = "0.1.0"
