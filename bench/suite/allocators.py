"""The allocators under test, and what each needs in order to build and run."""

import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]


class UnavailableError(Exception):
    """Something that a back end needs is missing, or does not build."""


@dataclass(frozen=True)
class Allocator:
    name: str
    backend: str
    is_peer: bool = True
    env: dict[str, str] = field(default_factory=dict)


def _expandable(enabled: bool) -> dict[str, str]:
    setting = f"expandable_segments:{enabled}"
    return {"PYTORCH_ALLOC_CONF": setting, "PYTORCH_CUDA_ALLOC_CONF": setting}


ALLOCATORS = {
    allocator.name: allocator
    for allocator in (
        Allocator("ebbtide", "ebbtide", is_peer=False),
        Allocator("hooked", "hooked", is_peer=False),
        Allocator("torch", "torch", env=_expandable(False)),
        Allocator("expandable", "torch", env=_expandable(True)),
        Allocator("async", "cuda_async"),
        Allocator("rmm", "rmm"),
    )
}


@dataclass(frozen=True)
class Flags:
    compile: list[str]
    link: list[str]


def version(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _package_folders(name: str) -> list[Path]:
    """Finds a package without importing it: importing PyTorch takes seconds."""
    spec = importlib.util.find_spec(name)
    return [Path(path) for path in (spec and spec.submodule_search_locations) or []]


def _package(name: str) -> Path:
    folders = _package_folders(name)
    if not folders:
        raise UnavailableError(f"{name} is not installed: see bench/requirements.txt")
    return folders[0]


def toolkit() -> Path:
    """A CUDA toolkit, or else NVIDIA's wheels. Only its headers and runtime are used."""
    roots = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parents[1])
    roots += [Path("/usr/local/cuda"), *sorted(Path("/usr/local").glob("cuda-*"), reverse=True)]
    roots += [folder / "cu13" for folder in _package_folders("nvidia")]
    for root in roots:
        if (root / "include/cuda.h").is_file():
            return root
    raise UnavailableError("found no cuda.h: set CUDA_HOME, or install bench/requirements.txt")


def _shared(folder: Path, *libraries: str) -> list[str]:
    return [f"-L{folder}", f"-Wl,-rpath,{folder}", *(f"-l{name}" for name in libraries)]


def _cuda_runtime() -> list[str]:
    """Static where possible, as nvcc links it."""
    root = toolkit()
    if static := next(root.glob("lib*/**/libcudart_static.a"), None):
        return [str(static), "-lrt"]
    if shared := next(root.glob("lib*/**/libcudart.so*"), None):
        return _shared(shared.parent, f":{shared.name}")
    raise UnavailableError(f"found no CUDA runtime library under {root}")


def _ebbtide(bin_dir: Path) -> Flags:
    for name in ("ebbtide", "libebbtide.so"):
        if not (bin_dir / name).is_file():
            raise UnavailableError(f"{bin_dir} holds no {name}")
    return Flags([f"-I{REPOSITORY / 'include'}"], _shared(bin_dir, "ebbtide"))


def _hooked(bin_dir: Path) -> Flags:
    flags = _ebbtide(bin_dir)
    return Flags(flags.compile, flags.link + _cuda_runtime())


def _cuda_async(_: Path) -> Flags:
    return Flags([], _cuda_runtime())


def _torch(_: Path) -> Flags:
    torch = _package("torch")
    if not (torch / "lib/libc10_cuda.so").is_file():
        raise UnavailableError("this PyTorch was built without CUDA")
    # c10_cuda finds the runtime that it was built for through its own search path.
    link = [*_shared(torch / "lib", "c10_cuda", "c10"), "-Wl,--allow-shlib-undefined"]
    return Flags([f"-isystem{torch / 'include'}"], link)


def _rmm(_: Path) -> Flags:
    rmm, logger = _package("librmm"), _package("rapids_logger")
    # RMM ships the CCCL that it was built with, which must come before the toolkit's.
    includes = (rmm / "include/rapids", rmm / "include", logger / "include")
    # librmm does not know where its logger is, so the executable has to load that itself.
    link = ["-Wl,--no-as-needed", *_shared(rmm / "lib64", "rmm")]
    link += _shared(logger / "lib64", "rapids_logger")
    return Flags([f"-isystem{folder}" for folder in includes], link + _cuda_runtime())


BACKENDS: dict[str, Callable[[Path], Flags]] = {
    "ebbtide": _ebbtide,
    "hooked": _hooked,
    "cuda_async": _cuda_async,
    "torch": _torch,
    "rmm": _rmm,
}
