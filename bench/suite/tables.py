"""Markdown tables with a column for each allocator, and a verdict where there is a target."""

from collections.abc import Callable
from dataclasses import dataclass

from .allocators import ALLOCATORS

# One figure for each allocator that has it.
Figures = dict[str, float]
# Gives a row's last cell.
Judge = Callable[[Figures], str]


@dataclass(frozen=True)
class Row:
    label: str
    cells: dict[str, str]
    verdict: str = ""


def table(title: str, names: list[str], rows: list[Row], absent: str = "failed") -> str:
    header = ["", *names]
    lines = [[row.label, *(row.cells.get(name, absent) for name in names)] for row in rows]
    if any(row.verdict for row in rows):
        header.append("ebbtide's target")
        lines = [[*line, row.verdict] for line, row in zip(lines, rows, strict=True)]
    rule = ["-", *["-:"] * len(names), "-"][: len(header)]
    return f"{title}\n\n" + "\n".join(f"|{'|'.join(line)}|" for line in (header, rule, *lines))


def row(label: str, figures: Figures, style: str, judge: Judge | None = None) -> Row:
    cells = {name: format(figure, style) for name, figure in figures.items()}
    return Row(label, cells, judge(figures) if judge and "ebbtide" in figures else "")


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def at_least(bound: float) -> Judge:
    return lambda figures: verdict(f"≥ {bound:g}", figures["ebbtide"] >= bound)


def at_most(bound: float) -> Judge:
    return lambda figures: verdict(f"≤ {bound:g}", figures["ebbtide"] <= bound)


def against_peers(best: Callable[[list[float]], float], bound: float | None = None) -> Judge:
    """Compares with the best peer. With no bound, it only says where ebbtide loses."""

    def judge(figures: Figures) -> str:
        peers = [figure for name, figure in figures.items() if ALLOCATORS[name].is_peer]
        if not peers or best(peers) <= 0:
            return "no peer"
        ratio = figures["ebbtide"] / best(peers)
        limit = 1 if bound is None else bound
        met = best([ratio, limit]) == ratio
        if bound is None:
            return f"{ratio:.2f}x best peer{'' if met else ', **loses**'}"
        return verdict(f"{ratio:.2f}x best peer, {'≤' if best is min else '≥'} {bound:.2g}", met)

    return judge
