"""Real RMM, made to run on the simulated card, where its own CUDA runtime cannot start.

That runtime is linked into librmm.so. Its entry points become jumps to the stand-in's.
"""

import ctypes
import json
import mmap
import os
import struct
from pathlib import Path

import rmm
from cuda.bindings import runtime

_stand_in = ctypes.CDLL(os.environ["STANDIN_RUNTIME"])


def _redirect(address, target):
    # jmp *0(%rip), and then the target.
    jump = b"\xff\x25\0\0\0\0" + struct.pack("Q", target)
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(2 * mmap.PAGESIZE), access) == 0
    ctypes.memmove(address, jump, len(jump))


def _get_device():
    card = ctypes.c_int()
    return runtime.cudaError_t(_stand_in.cudaGetDevice(ctypes.byref(card))), card.value


_maps = Path("/proc/self/maps").read_text().splitlines()
_base = int(next(line for line in _maps if line.endswith("/librmm.so")).partition("-")[0], 16)
for _name, _offset in json.loads(os.environ["STANDIN_RMM_ENTRIES"]).items():
    if _function := getattr(_stand_in, _name, None):
        _redirect(_base + _offset, ctypes.cast(_function, ctypes.c_void_p).value)

# RMM's Python code goes through cuda-bindings, which has a runtime of its own.
runtime.cudaGetDevice = _get_device
runtime.cudaSetDevice = lambda card: (runtime.cudaError_t(_stand_in.cudaSetDevice(card)),)

__all__ = ["rmm"]
