"""Which memory an array of each framework refers to. Nothing here waits for the GPU."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ebbtide._why.objects import class_attribute, derives, imported, instance_dict, is_a


class Extent(NamedTuple):
    """One allocation, as an array sees it."""

    library: str
    # Negative where it cannot be known yet. It then only tells the extent from others.
    address: int
    size_bytes: int
    # How much of it the array shows.
    shown_bytes: int
    # Negative for host memory, and None where the array does not say.
    card: int | None


Reader = Callable[[Any], Iterator[Extent]]

_NUMBA_DRIVER = "numba.cuda.cudadrv.driver"
_RMM_BUFFERS = "rmm.pylibrmm.device_buffer"


def classes() -> list[tuple[type, Reader | None]]:
    """The classes of arrays that have been imported. The first that fits decides."""
    known: list[tuple[str, str, Reader | None]] = [
        ("cupy._core.core", "_ndarray_base", _cupy_array),
        ("cupy.cuda.memory", "MemoryPointer", _cupy_pointer),
        ("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase", _numba_array),
        # Numba's own table of allocations lists these, and does not keep them from being freed.
        (_NUMBA_DRIVER, "AutoFreePointer", None),
        (_NUMBA_DRIVER, "MemoryPointer", _numba_pointer),
        (_NUMBA_DRIVER, "OwnedPointer", _numba_pointer),
        ("jax._src.array", "ArrayImpl", _jax_array),
        (_RMM_BUFFERS, "DeviceBuffer", _rmm_buffer),
        ("torch._C", "StorageBase", _torch_storage),
        ("torch._C", "TensorBase", torch_tensor),
    ]
    found = ((imported(module, name), reader) for module, name, reader in known)
    return [(base, reader) for base, reader in found if is_a(base, type)]


def reader_for(kind: type, among: list[tuple[type, Reader | None]]) -> Reader | None:
    """None for a class whose instances are no arrays."""
    reader = next((reader for base, reader in among if derives(kind, base)), None)
    return None if reader is torch_tensor and dispatches_in_python(kind) else reader


def dispatches_in_python(kind: type) -> bool:
    """Such a tensor answers with its own code. Its data is in the tensors among its attributes."""
    plain = class_attribute(imported("torch", "Tensor"), "__torch_dispatch__")
    return class_attribute(kind, "__torch_dispatch__") is not plain


def is_a_storage(value: object) -> bool:
    """Reading a tensor makes one, which PyTorch then keeps for as long as the memory lives."""
    return is_a(value, imported("torch._C", "StorageBase"))


def torch_owners() -> list[type]:
    """The classes of modules and optimisers, as far as they are imported."""
    names = (("torch.nn.modules.module", "Module"), ("torch.optim.optimizer", "Optimizer"))
    return [kind for name in names if is_a(kind := imported(*name), type)]


def with_subclasses(kinds: list[type]) -> list[type]:
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def readers() -> dict[int, Reader]:
    """For every class of arrays, by its id."""
    among = classes()
    kinds = with_subclasses([base for base, _ in among])
    return {id(kind): reader for kind in kinds if (reader := reader_for(kind, among))}


def extents(reader: Reader, array: Any) -> list[Extent]:
    """Empty for one that is half made, freed, sparse or otherwise without an address."""
    try:
        return list(reader(array))
    except Exception:
        return []


def without_overrides() -> AbstractContextManager[object]:
    """Turns off `__torch_function__`, of subclasses and of modes, on this thread."""
    guard: AbstractContextManager[object] = (
        imported("torch._C", "DisableTorchFunction") or nullcontext
    )()
    return guard


def _cupy_array(array: Any) -> Iterator[Extent]:
    base = imported("cupy._core.core", "_ndarray_base")
    pointer, size, dtype = (vars(base)[name].__get__(array) for name in ("data", "size", "dtype"))
    for extent in _cupy_pointer(pointer):
        yield extent._replace(shown_bytes=size * dtype.itemsize)


def _cupy_pointer(pointer: Any) -> Iterator[Extent]:
    memory = vars(sys.modules["cupy.cuda.memory"].MemoryPointer)["mem"].__get__(pointer)
    yield Extent("CuPy", memory.ptr, memory.size, memory.size, memory.device_id)


def _numba_array(array: Any) -> Iterator[Extent]:
    return _numba_pointer(instance_dict(array)["gpu_data"])


def _numba_pointer(pointer: Any) -> Iterator[Extent]:
    fields = instance_dict(pointer)
    if is_a(pointer, imported(_NUMBA_DRIVER, "OwnedPointer")):
        whole, shown = fields["_mem"], fields["_view"]
        yield Extent("Numba", int(whole.device_pointer), whole.size, shown.size, None)
    else:
        yield Extent("Numba", int(fields["device_pointer"]), fields["size"], fields["size"], None)


def _jax_array(array: Any) -> Iterator[Extent]:
    if array.is_deleted():
        return
    shards = [array] if len(array.sharding.device_set) == 1 else array._arrays
    for number, shard in enumerate(shards):
        (device,) = shard.sharding.device_set
        card = device.local_hardware_id if device.platform == "gpu" else -1
        # To ask for the address of a result that is still being computed could wait for it.
        address = shard.unsafe_buffer_pointer() if shard.is_ready() else -id(array) - number
        yield Extent("JAX", address, shard.nbytes, shard.nbytes, card)


def _rmm_buffer(buffer: Any) -> Iterator[Extent]:
    base = sys.modules[_RMM_BUFFERS].DeviceBuffer
    address, size_bytes = (vars(base)[name].__get__(buffer) for name in ("ptr", "size"))
    yield Extent("RMM", address, base.capacity(buffer), size_bytes, None)


def torch_tensor(tensor: Any) -> Iterator[Extent]:
    native = sys.modules["torch._C"]
    base = native.TensorBase
    # To ask for the address of a lazy copy would make the copy.
    if native._has_storage(tensor) and not native._is_cow_tensor(tensor):
        for extent in _torch_storage(base.untyped_storage(tensor)):
            yield extent._replace(shown_bytes=base.numel(tensor) * base.element_size(tensor))


def _torch_storage(storage: Any) -> Iterator[Extent]:
    base = sys.modules["torch._C"].StorageBase
    device, size_bytes = vars(base)["device"].__get__(storage), base.nbytes(storage)
    if device.type in ("cuda", "cpu"):
        card = device.index if device.type == "cuda" else -1
        yield Extent("PyTorch", base.data_ptr(storage), size_bytes, size_bytes, card)
