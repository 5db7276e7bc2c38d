"""Whether writing to an output changes a source."""

import mmap
import os
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from ebbtide._streaming.frameworks.base import HostArray

HALO_IN_PLACE = "with a halo, out cannot be a source: later chunks need its old rows"


def overwrites(out: Any, source: Any) -> bool:
    """Says whether it does so row for row. Any other overlap raises `ValueError`."""
    if not (isinstance(out, np.ndarray) and isinstance(source, np.ndarray)):
        return bool(_identity(out) == _identity(source))
    out = _as_if_mapped_with(out, source)
    if not _share_memory(out, source):
        return False
    if (out.ctypes.data, out.strides[0]) != (source.ctypes.data, source.strides[0]):
        raise ValueError("out overlaps a source, and not row for row: use another array")
    return True


def _identity(data_set: Any) -> Any:
    """h5py and Zarr make a new object each time that one is opened."""
    if isinstance(data_set, getattr(sys.modules.get("h5py"), "Dataset", ())):
        return getattr(data_set, "id", None)
    if isinstance(data_set, getattr(sys.modules.get("zarr"), "Array", ())):
        return _zarr_location(data_set)
    return id(data_set)


def _zarr_location(array: Any) -> str:
    """One folder can be opened by a relative path, by a link, or through fsspec, as Dask does."""
    store = array.store
    # Zarr 3 calls a folder `root`. Its other stores, and those of Zarr 2, have a `path`.
    root = getattr(store, "root", None) or getattr(store, "path", None)
    if not isinstance(root, str | os.PathLike):
        return str(getattr(array, "store_path", (id(store), array.path)))
    protocol = store.fs.protocol if hasattr(store, "fs") else "file"
    path = f"{root}/{array.path}"
    return os.path.realpath(path) if "file" in protocol else f"{protocol}://{path}"


def _mapped_file(array: Any) -> tuple[tuple[int, int], int] | None:
    """The device and inode of an array's file, and the address that its first byte would have."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    if not isinstance(array, np.memmap) or array.filename is None:
        return None
    try:
        status = os.stat(array.filename)
    except OSError:
        return None
    return (status.st_dev, status.st_ino), array.ctypes.data - array.offset


def _as_if_mapped_with(array: HostArray, other: HostArray) -> HostArray:
    """Two maps of one file share no addresses. The result is for comparing, and not to be read."""
    ours, theirs = _mapped_file(array), _mapped_file(other)
    if not (ours and theirs and ours[0] == theirs[0]):
        return array
    moved = array.__array_interface__ | {"data": (array.ctypes.data - ours[1] + theirs[1], True)}
    return np.asarray(SimpleNamespace(__array_interface__=moved))


def _share_memory(first: HostArray, second: HostArray) -> bool:
    """Columns of one array do not. An answer that would take long counts as yes."""
    try:
        return bool(np.shares_memory(first, second, max_work=10_000))  # type: ignore[arg-type]
    except RuntimeError:
        return True
