"""Recording a program, and comparing its call sites with its source."""

import collections
import json

from support import EBBTIDE
from support.processes import run


def line_of(source, remark):
    """`file:line` of the one line that has `remark` in a comment."""
    lines = enumerate(source.read_text().splitlines(), 1)
    starts = ("/*", "//", "!", "#")
    (number,) = (n for n, line in lines if any(f"{start} {remark}" in line for start in starts))
    return f"{source.name}:{number}"


def place(site):
    """A site's line, or else its function, or else its module."""
    frame = site["place"]
    if frame and frame["file"]:
        return f"{frame['file'].rpartition('/')[2]}:{frame['line']}"
    return frame and (frame["function"] or frame["module"])


def live_bytes(sites):
    """By library and place."""
    found = collections.Counter()
    for site in sites:
        found[site["library"], place(site)] += site["live_bytes"]
    return dict(found)


def report_on(recording, origin=None):
    """What `ebbtide report` finds. A failure shows the recording's `origin` too."""
    outcome = run([EBBTIDE, "report", "--json", recording])
    assert outcome.status == 0, (outcome.stderr, origin)
    return json.loads(outcome.stdout)


class Recorded:
    """The outcome of a command under `run --record`, and the report on it."""

    def __init__(self, card, folder, *command, env=None):
        recording = folder / "run.ebb"
        self.outcome = card.run(*command, env=env, record=recording)
        report = report_on(recording, self.outcome)
        self.findings = report["findings"]
        (self.summary,) = report["recordings"]
        assert self.summary["cards"], self.outcome
        (self.card,) = self.summary["cards"]

    @property
    def survivors(self):
        return live_bytes(self.card["end"]["sites"])
