"""Reads what became of each test in another run of pytest."""

from xml.etree import ElementTree


def verdicts(path):
    """By each test's name: `passed`, or else `failure`, `error` or `skipped`, and then its text."""
    return {
        case.get("name"): "\n".join(
            f"{part.tag}: {part.text}" for part in case if not part.tag.startswith("system-")
        )
        or "passed"
        for case in ElementTree.parse(path).iter("testcase")
    }
