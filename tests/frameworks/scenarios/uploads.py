"""Numba uploads one data set after another."""

import functools
import time

import numpy as np
from numba import cuda

from . import CARD_BYTES, GIB, IDLE_S, share
from .card import Gauge
from .libraries import load, word


@functools.cache
def _host_data():
    return np.full(share(0.55, CARD_BYTES) // 4, word(1), np.int32)


def prepare():
    _host_data()


def upload(fraction):
    return cuda.to_device(_host_data()[: share(fraction, CARD_BYTES) // 4])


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
    spilled_bytes = ebbtide.stats().spilled_bytes
    return {"refused": refused, "intact": numba.intact(data, 1), "spilled_bytes": spilled_bytes}


def drop_with_cleanup_deferred():
    gauge = Gauge()
    with cuda.defer_cleanup():
        load("numba").take(GIB)
        time.sleep(IDLE_S)
        deferred_bytes = gauge.read()
    return {"deferred_bytes": deferred_bytes, "left_bytes": gauge.settle()}
