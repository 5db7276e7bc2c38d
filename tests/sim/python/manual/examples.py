"""The fenced blocks of the manual, and of the pages for those who work on ebbtide."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += [ROOT / it / "README.md" for it in ("tests", "crates/dev/sim", "crates/ledger")]
# Their blocks depend on each other, so test_guides.py runs each page as a whole.
GUIDES = {name: ROOT / f"docs/{name}.md" for name in ("notebook", "training", "serving")}

_BLOCK = re.compile(r"^ *(```+|~~~+) *(.*?)\n((?s:.*?))^ *\1$", re.MULTILINE)
_FILE_NAME = re.compile(r"(?://|!|#) (\w+\.\w+)\n")


def name_of(page):
    return str(page.relative_to(ROOT))


@dataclass
class Example:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"

    @property
    def file_name(self):
        """The name in a first line such as `// room.c`. Such a block is a file of its page."""
        named = _FILE_NAME.match(self.text)
        return named and named[1]


def examples_of(page):
    text = page.read_text()
    return [
        Example(page, text.count("\n", 0, it.start()) + 1, it[2], textwrap.dedent(it[3]))
        for it in _BLOCK.finditer(text)
    ]


EXAMPLES = [example for page in PAGES for example in examples_of(page)]
