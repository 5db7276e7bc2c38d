"""Turns one part of ebbtide off and on inside a process, between two slices."""

import ctypes
import mmap
import os
import re
import subprocess
from functools import cache
from importlib import import_module
from pathlib import Path

# The driver's calls that submit work or ask about a pointer.
_GATED = re.compile(
    r"cu(Launch|GraphLaunch|Memcpy|Memset|PointerGet|TensorMap|EventRecord|Stream(Wait|Write))\w*"
)
# A hook changes no more than this, at a function's start.
_HOOK_BYTES = 8


def pool_tensors(on: bool) -> None:
    import_module("ebbtide._native").pool_tensors(on)


def allow_spill(on: bool) -> None:
    """This also changes the default of `--pool`, as the option does."""
    os.environ["EBBTIDE_SPILL"] = "32GiB" if on else "0"
    import_module("ebbtide._native").manage()


def _mapping_of(address: int) -> tuple[Path, int]:
    """The file that is mapped there, and the place in it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, _, *path = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address < end:
            return Path(*path), address - start + int(offset, 16)
    raise LookupError(f"nothing is mapped at {address:#x}")


@cache
def _hooks() -> dict[int, tuple[bytes, bytes]]:
    """The first bytes of each gated function: in the driver's file, and with the hook."""
    driver, hooks = ctypes.CDLL("libcuda.so.1"), {}

    def address_of(name: str) -> int:
        return ctypes.cast(driver[name], ctypes.c_void_p).value or 0

    library, _ = _mapping_of(address_of("cuInit"))
    exports = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    with library.open("rb") as file:
        for address in map(address_of, filter(_GATED.fullmatch, exports.split())):
            original = os.pread(file.fileno(), _HOOK_BYTES, _mapping_of(address)[1])
            if original != (hooked := ctypes.string_at(address, _HOOK_BYTES)):
                hooks[address] = original, hooked
    if not hooks:
        raise RuntimeError(f"no launch or copy of {library} is hooked")
    return hooks


def hook_launches(on: bool) -> None:
    """Off, launches and copies go straight to the driver. That takes away the gate and all else
    that their hooks do, so the difference is an upper bound on the gate's cost.

    Both ways write every function, so that each leaves the processor's caches alike.
    """
    mprotect = ctypes.CDLL(None).mprotect
    for address, versions in _hooks().items():
        page = ctypes.c_void_p(address & -mmap.PAGESIZE)
        if mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC):
            raise PermissionError("the driver's code cannot be written here")
        ctypes.memmove(address, versions[on], _HOOK_BYTES)
