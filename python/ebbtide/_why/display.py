"""What `why()` returns, and how it shows itself."""

import dis
import html
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ebbtide import _native
from ebbtide._why.account import to_json

_MOST_LINES = 30
_COLUMNS = ("Size", "State", "Library", "Allocated at", "Kept by")
_ROLES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimiser state",
    "saved_activations": "saved activations",
    "other": "other",
}


class Account(dict[str, Any]):
    """Plain data: it refers to none of the program's objects."""

    def __repr__(self) -> str:
        return _native.account_text(to_json(self)).rstrip("\n")

    def _repr_html_(self) -> str:
        if not self["cards"]:
            return f"<pre>{html.escape(repr(self))}</pre>"
        notes = [f"<p>{_markup(note)}</p>" for note in self["notes"]]
        # These classes keep Jupyter from reading a dollar sign as mathematics.
        start = '<div class="tex2jax_ignore mathjax_ignore">'
        tables = [*map(_table, self["cards"]), *_pinned(self["pinned"])]
        return "\n".join([start, *tables, *notes, "</div>"])


def is_discarded(caller: FrameType | None) -> bool:
    """Whether the call that `caller` is making is a statement whose value nothing will show."""
    if caller is None:
        return True
    later = (each for each in dis.get_instructions(caller.f_code) if each.offset > caller.f_lasti)
    return next((each.opname == "POP_TOP" for each in later), False)


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _markup(text: str) -> str:
    """What is between backticks is code."""
    parts = _escaped(text).split("`")
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(parts))


def _size(size_bytes: int) -> str:
    return "-" * (size_bytes < 0) + _native.format_size(abs(size_bytes))


def _place(line: dict[str, Any]) -> str:
    place, purpose = line["place"], _escaped(line["purpose"] or "")
    if place is None:
        return purpose
    file = os.path.basename(place["file"])
    name = f"{file}:{place['line']}" if file else place["function"] or place["module"]
    code = f'<code title="{_escaped(place["file"])}">{_escaped(name)}</code>'
    return f"{code} ({purpose})" if purpose else code


def _holders(line: dict[str, Any]) -> str:
    whole_bytes = line["live_bytes"] + line["spilled_bytes"]
    return "<br>".join(
        _markup(each["text"])
        + ("" if each["kept_bytes"] == whole_bytes else f": {_size(each['kept_bytes'])}")
        + (f" <i>({_markup(each['remedy'])})</i>" if each["remedy"] else "")
        for each in line["kept_by"]
    )


def _rows(card: dict[str, Any]) -> Iterator[tuple[int, str, str, str, str]]:
    shown, rest = card["sites"][:_MOST_LINES], card["sites"][_MOST_LINES:]
    for state in ("live", "spilled"):
        key = f"{state}_bytes"
        for line in shown:
            yield line[key], state, _escaped(line["library"]), _place(line), _holders(line)
        yield sum(line[key] for line in rest), state, "", f"{len(rest)} more lines", ""
    for state in ("pending", "cached", "stranded"):
        for library in card["libraries"]:
            yield library[f"{state}_bytes"], state, _escaped(library["library"]), "", ""
    for overhead in card["context"]:
        rest_bytes = overhead["context_bytes"]
        for source in overhead["sources"]:
            rest_bytes -= source["context_bytes"]
            what = _markup(source["what"] + (f" for `{source['name']}`" if source["name"] else ""))
            yield (
                source["context_bytes"],
                "context",
                _escaped(source["library"]),
                _place(source),
                what,
            )
        yield max(rest_bytes, 0), "context", "", _escaped(overhead["cause"]), ""
    yield card["unexplained_bytes"] or 0, "unexplained", "", "", ""


def _row(tag: str, first: str, *others: str) -> str:
    cells = (f'<{tag} style="text-align:left">{each}</{tag}>' for each in others)
    size = f'<{tag} style="text-align:right;white-space:nowrap">{first}</{tag}>'
    return f"<tr>{size}{''.join(cells)}</tr>"


def _pinned(pinned: dict[str, Any]) -> Iterator[str]:
    if not pinned["held_bytes"]:
        return
    figures = [_size(pinned["held_bytes"])] + [
        f"{_size(each['cached_bytes'])} of it cached by {_escaped(each['library'])}"
        for each in pinned["caches"]
    ]
    yield f"<p><b>Pinned host memory</b>: {', '.join(figures)}</p>"
    yield f"<table><thead>{_row('th', 'Size', 'Library', 'Pinned at')}</thead><tbody>"
    for line in pinned["sites"][:_MOST_LINES]:
        yield _row("td", _size(line["held_bytes"]), _escaped(line["library"]), _place(line))
    yield "</tbody></table>"


def _roles(roles: dict[str, Any] | None) -> Iterator[str]:
    if roles is None:
        return
    sizes = ((roles[f"{role}_bytes"], title) for role, title in _ROLES.items())
    yield f"<p>PyTorch by role: {', '.join(f'{_size(n)} {title}' for n, title in sizes if n)}</p>"
    if modules := roles["modules"]:
        named = (f"{_size(it['size_bytes'])} `{it['name']}` ({it['class']})" for it in modules)
        yield f"<p>Largest modules: {_markup(', '.join(named))}</p>"


def _table(card: dict[str, Any]) -> str:
    figures = {
        "in this process": card["driver_bytes"],
        "held": card["held_bytes"] if card["driver_bytes"] is None else None,
        "free": card["free_bytes"],
        "limit": card["limit_bytes"],
        "on the card": card["total_bytes"],
        "spilled at most": card["peak_spilled_bytes"] or None,
        "moved": card["moved_out_bytes"] + card["moved_back_bytes"] or None,
    }
    caption = ", ".join(f"{_size(n)} {name}" for name, n in figures.items() if n is not None)

    body = [_row("td", _size(size_bytes), *rest) for size_bytes, *rest in _rows(card) if size_bytes]
    return "\n".join(
        [
            f"<p><b>GPU {card['card']}</b>: {caption}</p>",
            f"<table><thead>{_row('th', *_COLUMNS)}</thead><tbody>",
            *body,
            "</tbody></table>",
            *_roles(card["roles"]),
        ]
    )
