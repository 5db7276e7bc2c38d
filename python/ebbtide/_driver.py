"""The few questions that go straight to the driver. None starts it, or makes a context."""

import ctypes
import functools

from ebbtide import _native


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_installed() -> bool:
    """Starting it would fix CUDA_VISIBLE_DEVICES and spoil later forks, so this only loads it."""
    try:
        _driver()
    except OSError:
        return False
    return True


def cards_with_a_context() -> list[int]:
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if not is_installed() or _driver().cuDeviceGetCount(ctypes.byref(count)):
        return []
    get_state = _driver().cuDevicePrimaryCtxGetState
    return [
        card
        for card in range(count.value)
        if not get_state(card, ctypes.byref(flags), ctypes.byref(active)) and active.value
    ]


def card_bytes(card: int) -> int:
    """The driver must have been started."""
    total = ctypes.c_size_t()
    if status := _driver().cuDeviceTotalMem_v2(ctypes.byref(total), card):
        raise _native.Error(f"cannot read the size of GPU {card}: CUDA error {status}")
    return total.value
