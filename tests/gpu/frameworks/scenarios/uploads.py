"""Numba uploads one data set after another."""

import time

import numpy as np
from numba import cuda

from . import CARD_BYTES, GIB, IDLE_S, MIB, share
from .card import Gauge
from .libraries import load, word


def data_set(fraction):
    """Only the ends are checked, so only they are written: the rest takes no host memory."""
    data = np.zeros(share(fraction, CARD_BYTES) // 4, np.int32)
    data[:MIB] = data[-MIB:] = word(1)
    return data


def upload(fraction):
    return cuda.to_device(data_set(fraction))


def drop_and_upload_another(queue=None):
    gauge = Gauge()
    data = upload(0.45)
    figures = {"asked_bytes": data.nbytes, "live_bytes": gauge.read()}
    del data
    if queue is None:
        figures["left_bytes"] = gauge.settle()
    else:
        context = cuda.current_context()
        {"context": context, "manager": context.memory_manager}[queue].deallocations.clear()
        figures["left_bytes"] = gauge.read()
    return figures | {"intact": load("numba").intact(upload(0.45), 1)}


def rebind():
    import ebbtide

    numba, refused = load("numba"), False
    data = upload(0.45)
    try:
        data = upload(0.55)
    except Exception as error:
        if not numba.is_out_of_memory(error):
            raise
        refused = True
    # It is the first upload that spills, and that has gone by now.
    spilled_bytes = ebbtide.stats().peak_spilled_bytes
    return {"refused": refused, "intact": numba.intact(data, 1), "spilled_bytes": spilled_bytes}


def drop_with_cleanup_deferred():
    gauge = Gauge()
    with cuda.defer_cleanup():
        load("numba").take(GIB)
        time.sleep(IDLE_S)
        deferred_bytes = gauge.read()
    return {"deferred_bytes": deferred_bytes, "left_bytes": gauge.settle()}


def run_ahead():
    """Each step queues more copies than the GPU finishes before the host has made the next."""
    numba, gauge, stream = load("numba"), Gauge(), cuda.stream()
    field = numba.take(64 * MIB, 3)
    for _ in range(200):
        result = cuda.device_array_like(field)
        for _ in range(30):
            result.copy_to_device(field, stream=stream)
        field = result
    most_bytes = gauge.read()
    stream.synchronize()
    return {"most_bytes": most_bytes, "intact": numba.intact(field, 3)}
