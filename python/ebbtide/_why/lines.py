"""Finds the line of the account that an array's memory belongs to."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ebbtide._adapters import ADAPTERS
from ebbtide._why.arrays import Extent

# What CuPy and PyTorch round a request up to.
_UNIT_BYTES = 512
# PyTorch hands out a cached block whole where less than this would be left of it.
_SLACK_BYTES = 1 << 20
# Those whose memory a Python object may hold.
_HELD_FROM_PYTHON = {kind.title for kind in ADAPTERS.values()} | {"cuFFT", "program", "unknown"}
# Every other purpose is a library's own use, which no array leads to.
_ARRAY_PURPOSES = (None, "allocated before install()")


@dataclass(eq=False)
class Line:
    """A line of the account, and how much of it still has no holder."""

    card: int
    # Its part of the account.
    entry: dict[str, Any]
    open_bytes: int
    blocks: list["_Block"] = field(default_factory=list)
    # The sizes that its blocks without a holder are known to have.
    sizes: set[int] = field(default_factory=set)
    # Where the account lists only the largest blocks.
    has_unlisted: bool = False

    def take(self, size_bytes: int) -> int:
        taken = min(size_bytes, self.open_bytes)
        self.open_bytes -= taken
        return taken


@dataclass(eq=False)
class _Block:
    address: int
    size_bytes: int
    open_bytes: int
    line: Line


def rounded(size_bytes: int) -> int:
    return -(-size_bytes // _UNIT_BYTES) * _UNIT_BYTES


class Lines:
    def __init__(self, account: dict[str, Any]) -> None:
        self.all: list[Line] = []
        self._blocks: list[_Block] = []
        self._of_library: dict[str, list[Line]] = defaultdict(list)
        for card in account["cards"]:
            lines = [
                Line(card["card"], entry, entry["live_bytes"] + entry["spilled_bytes"])
                for entry in card["sites"]
            ]
            for listed in card["blocks"]:
                line, size_bytes = lines[listed["site"]], listed["size_bytes"]
                line.blocks.append(_Block(listed["address"], size_bytes, size_bytes, line))
            self.all += lines
        for line in self.all:
            self._blocks += line.blocks
            line.sizes = {rounded(block.size_bytes) for block in line.blocks}
            unlisted_bytes = line.open_bytes - sum(block.size_bytes for block in line.blocks)
            line.has_unlisted = unlisted_bytes > 0
            if (unlisted := line.entry["blocks"] - len(line.blocks)) > 0:
                line.sizes.add(rounded(unlisted_bytes // unlisted))
            if line.entry["purpose"] in _ARRAY_PURPOSES:
                self._of_library[line.entry["library"]].append(line)
        self._whole_bytes = sum(line.open_bytes for line in self.all)
        self._blocks.sort(key=lambda block: block.address)
        self._starts = [block.address for block in self._blocks]

    def open_share(self) -> float:
        """How much of the memory has no holder, though a Python object may hold it."""
        sought = (self._of_library.get(library, []) for library in _HELD_FROM_PYTHON)
        open_bytes = sum(line.open_bytes for lines in sought for line in lines)
        return open_bytes / max(self._whole_bytes, 1)

    def _block_of(self, extent: Extent) -> _Block | None:
        index = bisect_right(self._starts, extent.address) - 1
        if index < 0:
            return None
        block = self._blocks[index]
        return block if extent.address < block.address + block.size_bytes else None

    def is_open(self, extent: Extent) -> bool:
        """Whether it could account for memory that has no holder yet."""
        block = self._block_of(extent)
        return bool(block.open_bytes if block else self.candidates(extent))

    def claim(self, extent: Extent) -> tuple[Line, int] | None:
        """The line of the listed block that it lies in, and how much of that it accounts for."""
        if (block := self._block_of(extent)) is None:
            return None
        # A framework's own pool puts many arrays into one block.
        size_bytes = min(rounded(extent.size_bytes), block.open_bytes)
        if extent.address == block.address and block.size_bytes - size_bytes <= min(
            _SLACK_BYTES, size_bytes // 2
        ):
            size_bytes = block.open_bytes
        block.open_bytes -= size_bytes
        return block.line, block.line.take(size_bytes)

    def candidates(self, extent: Extent) -> list[Line]:
        """The lines that an extent in no listed block could belong to."""
        lines = [
            line
            for line in self._of_library.get(extent.library, [])
            if line.open_bytes
            and extent.card in (None, line.card)
            and (line.has_unlisted or extent.address < 0)
        ]
        size_bytes = rounded(extent.size_bytes)
        return [line for line in lines if size_bytes in line.sizes] or lines
