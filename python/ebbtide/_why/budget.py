"""How long a search may take, and how it shares the interpreter with the program's threads."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ebbtide import _native

# Beside busy threads the search works for a slice, and then sleeps. A thread that lets go of the
# GIL often, as each PyTorch operation does, would otherwise wait 5 ms to get it back every time.
_SLICE_S = 0.003
_SLEEP_S = 0.009
# Beside idle ones it only lets go of the GIL, so that one which has just woken can show itself.
_PAUSE_S = 0.0005
# Other threads count as busy for this long after one has moved on, or used this share of a core.
_BUSY_FOR_S = 0.05
_BUSY_SHARE = 0.05

_Item = TypeVar("_Item")


def _others_s() -> float:
    return time.process_time() - time.thread_time()


def _others_places() -> list[tuple[int, int]]:
    """A sandbox may count processor time in steps of 10 ms, and these change at once."""
    innermost = sys._current_frames()
    # A frame of ours in a variable of ours would be a cycle, and keep all its callers' variables.
    del innermost[threading.get_ident()]
    return [(id(frame.f_code), frame.f_lasti) for frame in innermost.values()]


class Pace:
    def __init__(self) -> None:
        self._slice_began = self._looked_at = self._busy_until = time.monotonic()
        self._others_s, self._places = _others_s(), _others_places()
        # The thread's processor time at the last slice's end. To read it takes a system call.
        self.worked_s = time.thread_time()
        self.has_met_busy_threads = False
        # A request that lacks room is waiting for the search to end.
        self.is_interrupted = False

    def give_way(self) -> None:
        """Sleeps if a slice is over and other threads may have work."""
        if time.monotonic() - self._slice_began < _SLICE_S:
            return
        self.is_interrupted |= _native.search_must_end()
        if self._places:
            time.sleep(_PAUSE_S)
        now, others_s, places = time.monotonic(), _others_s(), _others_places()
        share = (others_s - self._others_s) / (now - self._looked_at)
        if places and (places != self._places or share > _BUSY_SHARE):
            self._busy_until, self.has_met_busy_threads = now + _BUSY_FOR_S, True
        self._looked_at, self._others_s, self._places = now, others_s, places
        if now < self._busy_until:
            time.sleep(_SLEEP_S)
        self._slice_began, self.worked_s = time.monotonic(), time.thread_time()

    def over(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """For a loop that may be long, and has to run to its end."""
        for each in items:
            self.give_way()
            yield each


class Budget:
    """Counts the thread's own processor time, so a busy machine does not cut the search short."""

    def __init__(self, work_s: float, wall_s: float, pace: Pace) -> None:
        self._work_ends, self._wall_ends = pace.worked_s + work_s, time.monotonic() + wall_s
        self.pace = pace

    def left_s(self) -> float:
        """Every long loop asks this often, so it is also where other threads get their turn."""
        left_s = self.left_to_write_s()
        return 0 if self.pace.is_interrupted else left_s

    def left_to_write_s(self) -> float:
        """What has been found is still written down after an interruption."""
        self.pace.give_way()
        return min(self._work_ends - self.pace.worked_s, self._wall_ends - time.monotonic())

    def part(self, share: float, most_s: float = float("inf")) -> "Budget":
        work_s, wall_s = self._work_ends - self.pace.worked_s, self._wall_ends - time.monotonic()
        return Budget(min(share * work_s, most_s), share * wall_s, self.pace)
