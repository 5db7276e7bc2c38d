"""Reads a frame's variables, and leaves the frame as it was.

Before Python 3.13, `f_locals` stores a copy of the variables in the frame. That copy keeps them
alive after the function has deleted them, and a debugger writes it back. So there the frame's slots
are read directly. Those versions' layouts are final.
"""

import ctypes
import functools
import os
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, CodeType, FrameType, TracebackType
from typing import Any

from ebbtide._why.objects import imported, instance_dict, text_of

IS_FUNCTION = 0x1
_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
# In 3.11 and 3.12, the words of `_PyInterpreterFrame` that come before `localsplus`.
_HEADER_WORDS = 9
_FRAME_FIELDS = {
    id(types.GeneratorType): "gi_frame",
    id(types.CoroutineType): "cr_frame",
    id(types.AsyncGeneratorType): "ag_frame",
}


def _slots(frame: FrameType, kind: Any) -> tuple[Any, int]:
    """A pointer, and the index of the first variable behind it."""
    if sys.version_info < (3, 11):
        # The variables begin in the last word of the frame object.
        last_word = FrameType.__basicsize__ // _WORD_BYTES - 1
        return ctypes.cast(id(frame), ctypes.POINTER(kind)), last_word
    # This pointer is the frame's own `f_frame` field and no copy, so each subscript is one step
    # under the GIL. That matters because the variables move when their function returns.
    field = id(frame) + object.__basicsize__ + _WORD_BYTES
    return ctypes.POINTER(kind).from_address(field), _HEADER_WORDS


@functools.cache
def _layout_is_known(first: object = _WORD_BYTES, second: object = IS_FUNCTION) -> bool:
    slots, start = _slots(sys._getframe(), ctypes.c_size_t)
    return [slots[start], slots[start + 1]] == [id(first), id(second)]


def _slot_names(code: CodeType) -> tuple[str, ...]:
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def variables(frame: FrameType) -> list[tuple[str, Any]]:
    """A function's variables. The code of a module or a class has none."""
    code = frame.f_code
    if not code.co_flags & IS_FUNCTION:
        return []
    if sys.version_info >= (3, 13):
        return [(text_of(name), value) for name, value in frame.f_locals.items()]
    if not _layout_is_known():
        return []
    (slots, start), found = _slots(frame, ctypes.py_object), []
    shared = code.co_cellvars + code.co_freevars
    for index, name in enumerate(_slot_names(code), start):
        # An unbound variable raises this, in a slot or in a cell.
        with suppress(ValueError):
            value = slots[index]
            in_cell = name in shared and type(value) is CellType
            found.append((name, value.cell_contents if in_cell else value))
    return found


def can_suspend(kind: type) -> bool:
    return id(kind) in _FRAME_FIELDS


def suspended_in(value: Any) -> FrameType | None:
    """The frame of a generator or a coroutine that has not finished."""
    name = _FRAME_FIELDS.get(id(type(value)))
    return None if name is None else getattr(value, name)


def stack(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    """Outermost first."""
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def whereabouts(frame: FrameType) -> str:
    """Such as `step() at train.py:12`."""
    code = frame.f_code
    file = os.path.basename(_file_name(code.co_filename))
    return text_of(f"{code.co_name}() at {file}:{frame.f_lineno}")


def shell() -> object:
    shells = imported("IPython.core.interactiveshell", "InteractiveShell")
    return None if shells is None else shells._instance


def _file_name(file: str) -> str:
    """`In[3]` for an IPython cell, whose file has a hash for a name. Any other keeps its name."""
    compiler = instance_dict(shell()).get("compile")
    number = instance_dict(compiler).get("_filename_map", {}).get(file)
    return file if number is None else f"In[{number}]"


def name_cell(place: dict[str, Any] | None) -> None:
    if place is not None:
        place["file"] = _file_name(place["file"])
