"""A stand-in for JAX: only whether its backend has started."""

import os
import sys
from types import SimpleNamespace

__version__ = os.environ.get("STANDIN_VERSION", "0.11.2")
started = False
sys.modules["jax._src.xla_bridge"] = SimpleNamespace(backends_are_initialized=lambda: started)
