"""Reads the library's table of hooks from its source."""

import re

from . import ROOT

_TABLE = (ROOT / "crates/preload/src/hooks/table.rs").read_text()
# It takes a stream, but is older than per-thread streams.
_WITHOUT_A_VARIANT = {"cuLaunchGridAsync"}


def entries(source, opening):
    """The lines of a macro's table, so that none can go unread."""
    return re.findall(r"^ +(?!//)(\S.*)", source.split(f"\n{opening}\n")[1].split("\n}")[0], re.M)


def _rows():
    for line in entries(re.sub(r"\)\]\n +", ")] ", _TABLE), "hooks! { |call, default|"):
        row = re.match(r"(#\[gated.*?\)\] )?(\w+)(?: / (\w+))?\((.*?)\) =>", line)
        mark, *names, arguments = row.groups()
        yield from ((name, arguments, bool(mark)) for name in names if name)


def hooks():
    """The arguments of each name in `hooks!`."""
    return {name: arguments for name, arguments, _ in _rows()}


def submissions():
    """The stream's position for each name that `submissions!` hooks, or -1 if it takes none."""
    positions = {}
    for line in entries(_TABLE, "submissions! { |word|"):
        at, names = re.fullmatch(r"(?:stream at (\d)|default stream), .* => (.*);", line).groups()
        for name in names.split(", "):
            suffixes = [""] if name in _WITHOUT_A_VARIANT else ["", "_ptsz" if at else "_ptds"]
            positions |= {name + suffix: int(at or -1) for suffix in suffixes}
    return positions


def gated_only():
    """How many words the hook of each name in `gated!` passes on."""
    rows = (re.fullmatch(r"(\d+) words: (.*);", it).groups() for it in entries(_TABLE, "gated! {"))
    return {name: int(words) for words, names in rows for name in names.split(", ")}


def gated():
    """Every name whose hook takes a pass of the launch gate."""
    return {name for name, _, is_gated in _rows() if is_gated} | {*submissions(), *gated_only()}
