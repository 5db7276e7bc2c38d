"""Tells the library what only the frameworks know of the time before the hooks came."""

import functools
import json
import sys
from collections import defaultdict
from typing import Any

from ebbtide import _caches, _library, _native
from ebbtide._messages import say_once


@functools.cache
def name_blocks() -> None:
    """A block that no framework accounts for keeps the library `unknown`."""
    if _library.settings().preloaded or not _native.cards_with_a_context():
        return
    try:
        # First, since another framework's array may be a view of a tensor.
        if torch := sys.modules.get("torch"):
            _name_segments(torch.cuda)
        _name_arrays()
        _name_caches()
        _find_captures()
    except Exception as error:
        say_once(f"could not tell whose the earlier memory is: {error!r}")


def _find_captures() -> None:
    """The driver cannot list its streams, so it is asked about those that the frameworks have made.

    A reset leaves their handles dangling. So there must be a sign that a capture is possible.
    """
    from ebbtide._why import heap_scan

    def instances(module: str, name: str) -> list[Any]:
        kind = getattr(sys.modules.get(module), name, None)
        return heap_scan.instances([id(kind)]) if kind else []

    torch_streams, cupy_streams = [], []
    if instances("torch.cuda", "CUDAGraph"):
        # Another library's stream, which may be gone, has its handle for an id.
        found = instances("torch.cuda", "Stream")
        torch_streams = [each for each in found if each.stream_id != each.cuda_stream]
    if "cupy" in sys.modules:
        cards = json.loads(_native.account())["cards"]
        if any(each["library"] == "CuPy" for card in cards for each in card["libraries"]):
            cupy_streams = instances("cupy.cuda", "Stream")
    handles = [each.cuda_stream for each in torch_streams]
    _native.find_captures(handles + [each.ptr for each in cupy_streams])


def _name_segments(cuda: Any) -> None:
    if not cuda.is_initialized() or cuda.get_allocator_backend() != "native":
        return
    segments = cuda.memory_snapshot()
    _native.name_earlier("PyTorch", [(each["address"], each["total_size"]) for each in segments])
    tensors: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for segment in segments:
        address, live = segment["address"], tensors[segment["device"]]
        if any(pool := segment["segment_pool_id"]):
            extent = address, segment["total_size"]
            _native.add_earlier_private_segment(segment["device"], pool, extent)
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                live.append((address, block["size"]))
            address += block["size"]
    for card, blocks in tensors.items():
        _native.add_earlier_tensors(card, blocks)


def _name_arrays() -> None:
    from ebbtide._why import arrays, heap_scan

    readers, ranges = arrays.readers(), defaultdict(set)
    for array in heap_scan.instances(readers):
        if (reader := readers[id(type(array))]) is not arrays.torch_tensor:
            for extent in arrays.extents(reader, array):
                if extent.address > 0 and extent.library != "PyTorch":
                    ranges[extent.library].add((extent.address, extent.size_bytes))
    for library, found in ranges.items():
        _native.name_earlier(library, list(found))


def _name_caches() -> None:
    """No array leads to a cache, so a framework gets the largest blocks that its figures lack."""
    for adapter in _caches.adapters:
        if not (usages := adapter.usage()):
            continue
        for card in json.loads(_native.account())["cards"]:
            if usage := usages.get(card["card"]):
                named = [line for line in card["sites"] if line["library"] == adapter.title]
                missing_bytes = usage.live_bytes + usage.cached_bytes
                missing_bytes -= sum(line["live_bytes"] for line in named)
                ranges = []
                for block in card["blocks"]:
                    is_unknown = card["sites"][block["site"]]["library"] == "unknown"
                    if is_unknown and block["size_bytes"] <= missing_bytes:
                        ranges.append((block["address"], block["size_bytes"]))
                        missing_bytes -= block["size_bytes"]
                _native.name_earlier(adapter.title, ranges)
