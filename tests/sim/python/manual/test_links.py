"""The manual's links lead to files, and to headings, that exist."""

import re

import pytest
from examples import PAGES, examples_of, name_of

from support import ROOT


def prose_of(page):
    text = page.read_text()
    for example in examples_of(page):
        text = text.replace(example.text, "")
    return text


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor and anchor not in anchors_of(target))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "bench/README.md"], ids=name_of
)
def test_each_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page))
    assert [link for link in links if is_broken(link, page)] == []
