"""What the rest of the package asks of an adapter."""

import re
from typing import Any, ClassVar, NamedTuple

from ebbtide._library import Settings


class Reading(NamedTuple):
    """A framework's own allocator at one moment."""

    # Compares unequal once the framework has allocated.
    activity: object
    # The bytes that emptying would free, by card.
    cached: dict[int, int]

    @property
    def cached_bytes(self) -> int:
        return sum(self.cached.values())


class Usage(NamedTuple):
    """What a framework's own allocator has taken from the driver on one card."""

    live_bytes: int
    cached_bytes: int
    # The addresses of the cached ones, where each is an allocation of the driver's.
    cached_at: frozenset[int] = frozenset()


class Adapter:
    """Making one changes nothing in the framework. The defaults suit one that has no cache."""

    title: ClassVar[str]
    # The first known version, and the first that is not, if there is such a bound.
    versions: ClassVar[tuple[tuple[int, int], tuple[int, int] | None]]
    # Its allocator holds a lock across driver calls, and emptying it waits for the GPU.
    waits_under_lock: ClassVar[bool] = False
    # Keeping its cache can save the program time.
    reuses_cache: bool = True
    # What it raises when the GPU, and not the adapter, is at fault.
    gpu_errors: tuple[type[Exception], ...] = ()

    def __init__(self, module: Any) -> None:
        self.module = module

    @staticmethod
    def version(module: Any) -> str:
        return str(getattr(module, "__version__", "unknown"))

    @classmethod
    def knows(cls, version: str) -> bool:
        found = re.match(r"(\d+)\.(\d+)", version)
        first, end = cls.versions
        number = (int(found[1]), int(found[2])) if found else (0, 0)
        return first <= number and (end is None or number < end)

    @classmethod
    def withdraw(cls) -> None:
        """Takes back what was set up for a version that turns out to be unknown."""

    def attach(self, settings: Settings) -> str | None:
        """Takes the framework over as far as it can, and says what was missed, if anything."""
        return None

    def read(self) -> Reading:
        """Runs on any thread, several times a second. It starts no driver and makes no context."""
        return Reading(None, {})

    def usage(self) -> dict[int, Usage]:
        """By card. It leaves out what the library can tell for itself, and makes no context."""
        return {}

    def unseen_requests(self) -> int:
        """How many arrays it has served, unseen by the hooks, from a cache that it keeps."""
        return 0

    def empty(self) -> None:
        """Empties the cache. It runs on any thread, with the GPU idle and no capture under way."""

    def collect(self) -> None:
        """Frees what other processes have finished with. It runs on any thread."""

    def cached_pinned_bytes(self) -> int:
        """The least that `empty_pinned` would free."""
        return 0

    def empty_pinned(self) -> None:
        """Like `empty`, for its cache of pinned host memory. A context is current."""

    def drop_work_areas(self) -> None:
        """Drops what the calling thread keeps live only to save time."""
