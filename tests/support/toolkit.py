"""Finding the parts of CUDA that the tests compile with."""

import functools
import importlib.util
import os
import shutil
from pathlib import Path


def _toolkits():
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if on_path := shutil.which("nvcc"):
        homes.append(Path(on_path).resolve().parent.parent)
    return [*homes, Path("/usr/local/cuda")]


def _wheels():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    return [Path(folder, name) for folder in folders for name in ("cu13", "cuda_runtime")]


def nvcc():
    """The CUDA compiler, or None."""
    return next((path for home in _toolkits() if (path := home / "bin/nvcc").exists()), None)


def cuda_library(name):
    """One of NVIDIA's shared libraries in any version, or None."""
    homes = _toolkits() + _wheels()
    return next((path for home in homes for path in home.glob(f"lib*/{name}.*")), None)


@functools.cache
def cuda_include():
    for home in _toolkits() + _wheels():
        if (home / "include/cuda.h").exists():
            return home / "include"
    raise FileNotFoundError("no cuda.h: install tests/requirements.txt, or set CUDA_HOME")
