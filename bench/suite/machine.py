"""The card, driver and versions that a result belongs to."""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from .allocators import UnavailableError, version
from .build import COMPILER


def _first_line(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0].strip()


def _card() -> dict[str, Any]:
    """Also keeps the driver awake, which spares each child a slow start. Makes no context."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnavailableError(f"no NVIDIA driver: {error}") from error
    if status := cuda.cuInit(0):
        raise UnavailableError(f"no usable GPU: cuInit failed with error {status}")
    name, total, api = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_int()
    cuda.cuDeviceGetName(name, len(name), 0)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0)
    cuda.cuDriverGetVersion(ctypes.byref(api))
    return {
        "card": name.value.decode(),
        "card_bytes": total.value,
        "cuda": f"{api.value // 1000}.{api.value % 1000 // 10}",
    }


def describe(bin_dir: Path) -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        **_card(),
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "cpu": cpu and cpu[1],
        "cores": len(os.sched_getaffinity(0)),
        "kernel": os.uname().release,
        "compiler": _first_line(COMPILER, "--version"),
        "ebbtide": _first_line(str(bin_dir / "ebbtide"), "--version"),
        "torch": version("torch"),
        "rmm": version("librmm-cu13", "librmm-cu12"),
        "settings": {key: text for key, text in os.environ.items() if key.startswith("EBBTIDE_")},
    }
