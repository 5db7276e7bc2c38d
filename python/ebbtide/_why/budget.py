"""How long a search may take, and how it shares the interpreter with the program's threads."""

import sys
import time

# Beside busy threads the search works for a slice, and then sleeps. A thread that lets go of the
# GIL often, as each PyTorch operation does, would otherwise wait 5 ms to get it back every time.
_SLICE_S = 0.003
_SLEEP_S = 0.009
# Other threads are busy if they use this share of a processor over a window.
_BUSY_SHARE = 0.05
_WINDOW_S = 0.05
# They are idle once they have not been busy for this long.
_IDLE_AFTER_S = 0.3
# With fewer of the interpreter's allocations than this, a pass over the heap is no stall.
_SMALL_HEAP_BLOCKS = 250_000


def _others_s() -> float:
    return time.process_time() - time.thread_time()


class Pace:
    def __init__(self) -> None:
        self._is_alone = len(sys._current_frames()) == 1
        self._is_heap_small = 0 < sys.getallocatedblocks() < _SMALL_HEAP_BLOCKS
        self._began = self._slice_began = self._window_began = time.monotonic()
        self._others_s = _others_s()
        self._busy_at: float | None = None

    def give_way(self) -> None:
        """Sleeps if a slice is over and other threads may have work."""
        if self._is_alone or time.monotonic() - self._slice_began < _SLICE_S:
            return
        if self._window_began == self._began or not self._is_idle_since(self._busy_at):
            time.sleep(_SLEEP_S)
        else:
            # A thread that has just woken gets the GIL, and so shows that it is busy.
            time.sleep(_SLEEP_S / 50)
        self._slice_began = time.monotonic()
        self._observe()

    def may_scan_heap(self) -> bool:
        """A pass over the collector's list holds the GIL, so it must keep nobody waiting."""
        if self._is_alone or self._is_heap_small:
            return True
        while self._busy_at is None and not self._is_idle_since(self._began):
            time.sleep(_WINDOW_S)
            self._observe()
        self._observe()
        return self._is_idle_since(self._busy_at)

    def _is_idle_since(self, moment: float | None) -> bool:
        return moment is None or self._window_began - moment >= _IDLE_AFTER_S

    def _observe(self) -> None:
        now = time.monotonic()
        if (window_s := now - self._window_began) >= _WINDOW_S:
            others_s = _others_s()
            if others_s - self._others_s > _BUSY_SHARE * window_s:
                self._busy_at = now
            self._window_began, self._others_s = now, others_s


class Budget:
    """Counts the thread's own processor time, so a busy machine does not cut the search short."""

    def __init__(self, work_s: float, wall_s: float, pace: Pace) -> None:
        self._work_ends, self._wall_ends = time.thread_time() + work_s, time.monotonic() + wall_s
        self.pace = pace

    def left_s(self) -> float:
        """Every long loop asks this often, so it is also where other threads get their turn."""
        self.pace.give_way()
        return min(self._work_ends - time.thread_time(), self._wall_ends - time.monotonic())

    def part(self, share: float, most_s: float = float("inf")) -> "Budget":
        work_s, wall_s = self._work_ends - time.thread_time(), self._wall_ends - time.monotonic()
        return Budget(min(share * work_s, most_s), share * wall_s, self.pace)
