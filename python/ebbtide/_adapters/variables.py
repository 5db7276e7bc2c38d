"""Variables that we set for a framework, told apart from the user's by a marker.

A child process inherits both. While the two are equal the setting is ours, and may be taken back.
"""

import os
from typing import NamedTuple


class Marked(NamedTuple):
    name: str
    marker: str

    def set_default(self, value: str) -> None:
        if not os.environ.get(self.name):
            os.environ[self.name] = os.environ[self.marker] = value

    def is_ours(self) -> bool:
        return self.marker in os.environ and os.environ.get(self.name) == os.environ[self.marker]

    def take_back(self) -> None:
        if self.is_ours():
            del os.environ[self.name]
        os.environ.pop(self.marker, None)
