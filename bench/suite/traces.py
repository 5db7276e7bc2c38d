"""Checks a CSV trace, and packs it into the records that harness/trace.hpp reads."""

import gzip
import struct
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "traces"
HEADER = "time_us,op,id,bytes,stream"
CALL = struct.Struct("<QQIHH")


class TraceError(Exception):
    """A trace cannot be replayed."""


def name_of(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".csv")


def bundled() -> dict[str, Path]:
    return {name_of(path): path for path in sorted(FOLDER.glob("*.csv*"))}


class _Packer:
    def __init__(self) -> None:
        self.packed = bytearray()
        self.spare_slots: list[int] = []
        self.live: dict[str, tuple[int, int]] = {}
        self.streams = {0: 0}
        self.time_us = 0
        self.frees = 0

    def add(self, row: str) -> None:
        time_us, op, block, size_field, stream = row.split(",")
        if int(time_us) < self.time_us:
            raise ValueError("time goes backwards")
        self.time_us = int(time_us)
        if op == "alloc" and block not in self.live:
            slot = self.spare_slots.pop() if self.spare_slots else len(self.live)
            size = int(size_field)
            self.live[block] = slot, size
        elif op == "free" and block in self.live:
            slot, size = self.live.pop(block)
            self.spare_slots.append(slot)
            self.frees += size > 0
        else:
            raise ValueError(f"cannot {op} block {block}")
        index = self.streams.setdefault(int(stream), len(self.streams))
        # Every allocator answers an empty request with null, which would read as a refusal.
        if size != 0:
            self.packed += CALL.pack(self.time_us, size, slot, index, op == "alloc")


def pack(path: Path, cache: Path) -> Path:
    try:
        data = path.read_bytes()
        lines = (gzip.decompress(data) if path.suffix == ".gz" else data).decode().splitlines()
    except (OSError, EOFError, UnicodeDecodeError) as error:
        raise TraceError(f"cannot read the trace {path}: {error}") from error
    if lines[:1] != [HEADER]:
        raise TraceError(f"{path}: the first line must be {HEADER}")
    packer = _Packer()
    for number, row in enumerate(lines[1:], start=2):
        try:
            packer.add(row)
        except (ValueError, struct.error) as error:
            raise TraceError(f"{path}, line {number}: {error}") from error
    if not packer.frees:
        raise TraceError(f"{path}: no block is ever freed, so there is no free to time")
    output = cache / f"{name_of(path)}.trace"
    output.write_bytes(packer.packed)
    return output
