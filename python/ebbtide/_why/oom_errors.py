"""Recognises each framework's out-of-memory exception, and reads the request from it."""

import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

from ebbtide import _native
from ebbtide._why import frames
from ebbtide._why.objects import (
    exception_field,
    instance_dict,
    is_a,
    is_the_users,
    module_name,
    package_of,
    text_of,
    type_name,
)

_LIBRARIES = {
    **dict.fromkeys(("cupy", "cupyx", "cupy_backends"), "CuPy"),
    **dict.fromkeys(("numba", "numba_cuda"), "Numba"),
    **dict.fromkeys(("jax", "jaxlib"), "JAX"),
    "torch": "PyTorch",
    "rmm": "RMM",
}
# Other packages quote these, so they count only in a framework's or a built-in exception.
_OUT_OF_MEMORY = re.compile(
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CUDA error: out of memory"
    r"|CU[A-Z]+_(STATUS_)?ALLOC_FAILED|RESOURCE_EXHAUSTED.*(ut of memory|to allocate)"
)
_SIZE = r"([\d.]+) ?([KMGTPE]i)?(?:B|bytes)"
_ASKED = re.compile(rf"(?:to allocate|allocating|request for|Requested(?: size| +):) {_SIZE}")
_ALLOWED = re.compile(rf"{_SIZE} allowed")
_CARD = re.compile(r"(?:GPU|on device|device ordinal) (\d+)")
_TRACEBACK_OF_ANOTHER_PROCESS = "Traceback (most recent call last)"


class Cap(NamedTuple):
    """A limit that the program has set in the framework."""

    limit_bytes: int
    set_by: str


class OomError(NamedTuple):
    library: str
    # 0 where the exception does not say.
    asked_bytes: int
    card: int | None
    cap: Cap | None
    # The user's own line, as the ledger's `Frame`.
    place: dict[str, Any] | None


def find(error: BaseException) -> OomError | None:
    """The latest such exception among `error` and those that led to it."""
    return next(filter(None, map(_read, chain(error))), None)


def up_to_the_failure(error: BaseException) -> list[BaseException]:
    """`error` and those that led to it, as far back as the one that `find` reads."""
    errors = list(chain(error))
    return errors[: next(number for number, each in enumerate(errors, 1) if _read(each))]


def _message(error: BaseException) -> str:
    return " ".join(map(text_of, exception_field(error, "args")))


def chain(error: BaseException) -> Iterator[BaseException]:
    errors, known = [error], {id(error)}
    for each in errors:
        cause = exception_field(each, "__cause__")
        # A worker of a pool has failed, and this process's memory has nothing to do with it.
        if type_name(type(cause)).endswith("RemoteTraceback"):
            continue
        yield each
        is_group = type_name(type(each)).endswith("ExceptionGroup")
        members = getattr(each, "exceptions", ()) if is_group else ()
        for earlier in (cause, exception_field(each, "__context__"), *members):
            if earlier is not None and id(earlier) not in known:
                known.add(id(earlier))
                errors.append(earlier)


def _read(error: BaseException) -> OomError | None:
    kind, fields = type(error), instance_dict(error)
    text = _message(error)
    package = module_name(kind).partition(".")[0]
    if _TRACEBACK_OF_ANOTHER_PROCESS in text:
        return None
    library = _LIBRARIES.get(package)
    is_own = library is not None and type_name(kind) == "OutOfMemoryError"
    may_quote = library is not None or package in ("builtins", "cuda")
    if not (
        is_own or is_a(error, _native.OutOfMemory) or (may_quote and _OUT_OF_MEMORY.search(text))
    ):
        return None
    entries = list(frames.entries(exception_field(error, "__traceback__")))
    if library is None:
        inside = (_LIBRARIES.get(package_of(each.tb_frame.f_globals)) for each in entries[::-1])
        library = next(filter(None, inside), "JAX" if "RESOURCE_EXHAUSTED" in text else "program")

    asked_bytes, cap = _bytes(_ASKED.search(text)), None
    if library == "CuPy" and is_own:
        asked_bytes = fields.get("_size", 0)
        if fields.get("_limit"):
            cap = Cap(fields["_limit"], "`set_limit()` or CUPY_GPU_MEMORY_LIMIT")
    elif library == "PyTorch" and (allowed_bytes := _bytes(_ALLOWED.search(text))):
        cap = Cap(allowed_bytes, "`set_per_process_memory_fraction()`")
    card = int(found[1]) if (found := _CARD.search(text)) else None
    return OomError(library, min(asked_bytes, 2**64 - 1), card, cap, _place(entries))


def _bytes(found: re.Match[str] | None) -> int:
    if found is None:
        return 0
    power = " KMGTPE".index((found[2] or " ")[0])
    return int(float(found[1]) * (1 << 10 * power))


def _place(entries: list[TracebackType]) -> dict[str, Any] | None:
    for entry in reversed(entries):
        # Cython's frames can have globals with no module's name.
        if is_the_users(names := entry.tb_frame.f_globals) and package_of(names):
            code = entry.tb_frame.f_code
            line = max(entry.tb_lineno or 0, 0)
            return {"function": code.co_name, "file": code.co_filename, "line": line, "module": ""}
    return None
