"""The extension module: a thin layer over libebbtide.so. Nothing here is public.

Every call that can wait releases the GIL. Importing the module touches no GPU.
"""

from collections.abc import Callable
from typing import Any, final

class Error(RuntimeError): ...
class NoDriver(Error): ...
class OutOfMemory(Error): ...
class OverCap(OutOfMemory): ...

def open(library: str, started_with_stderr: bool) -> None:
    """Binds to the preloaded libebbtide.so, or else loads `library`. Must come first.

    It loads no driver. Raises `Error` if the preloaded library is from another build.
    """

def settings() -> tuple[bool, bool, str, float]:
    """The fields of `_library.Settings`, from the variables as they are now. Loads no driver."""

def check_limits(sizes: list[str | None]) -> None:
    """Raises `ValueError` for a bad size, or one so small that its unit was surely forgotten."""

def attach() -> None:
    """Hooks the driver, and counts what was allocated before, but does not start CUDA.

    Every call that uses the driver does this first. Only this one raises if hooks are forbidden.
    """

def manage() -> None:
    """Starts pooling and spilling, as the variables say. Until then memory is only counted."""

def share_limit(name_and_size: str) -> None:
    """Shares a limit, written `name=size`, with the children that are given the same."""

def name_earlier(library: str, ranges: list[tuple[int, int]]) -> None:
    """Gives a framework the blocks from before the hooks that overlap these addresses and sizes."""

def add_earlier_tensors(card: int, blocks: list[tuple[int, int]]) -> None:
    """Counts the live blocks that PyTorch's cache had before the hooks."""

def find_captures(streams: list[int]) -> None:
    """Keeps our fences out of captures from before the hooks on these streams, which must exist."""

def add_earlier_private_segment(card: int, pool: tuple[int, int], segment: tuple[int, int]) -> None:
    """Notes the address and size of a segment that a graph's pool or a `MemPool` had by then."""

def pool_tensors(on: bool) -> None:
    """For benchmarks. While it is off, PyTorch's own allocator serves new tensors, unwatched."""

def apply_torch_settings(options: str) -> None:
    """The program has given PyTorch's allocator these options, which may keep it from the pool."""

def bypass_tensors(on: bool) -> None:
    """While it is on, this thread's `memory_stats` and `empty_cache` leave out the pool."""

def pooled_tensors() -> str:
    """JSON: for each `card`, its `free_bytes` and its `blocks`.

    A block is an address, the size asked for, a stream, and whether it is freed but still in use.
    """

def released_torch_pools() -> int:
    """How many of PyTorch's private pools have lost their last user."""

def unknown_torch_methods() -> list[str]:
    """The virtual methods of PyTorch's allocator that the adapter does not know, mangled."""

def parse_size(text: str, card_bytes: int) -> int:
    """A size, or a share of `card_bytes`. Raises `ValueError` with a message that quotes it."""

def format_size(nbytes: int) -> str: ...
def card_count() -> int:
    """Starts the driver, but makes no context."""

def card_bytes(card: int) -> int:
    """Likewise."""

def cards_with_a_context() -> list[int]:
    """Starts nothing."""

def current_card() -> int | None:
    """The card of the calling thread's context. Starts nothing."""

def stats(card: int) -> dict[str, int | None]:
    """The fields of `ebbtide_stats`. `limit_bytes` is None where there is no limit."""

def pinned_bytes(addresses: list[int] | None = None) -> int:
    """The host memory that the process has pinned, or its blocks there. Starts nothing."""

def free_staging_slots() -> None:
    """Frees the pinned buffers that streaming keeps between calls."""

def trim(wait_s: float) -> int:
    """Releases free pages, and trims the driver's own pools. Returns the bytes released.

    It leaves the frameworks' caches, starts no driver and makes no context.
    """

def available(card: int) -> int:
    """How much a request could get within the card and the limit, counting free pages."""

def set_limit(card: int | None, size: str | None) -> None:
    """With no card, for every card: that starts no driver. With no size, lifts the limit."""

def set_helper(enabled: bool) -> None:
    """Lets a thread of the library's call `_reclaim`, once the process has a context.

    Disabling waits for a call under way: do so in `atexit`, so that the thread never enters an
    interpreter that is shutting down.
    """

def reclaim_on_this_thread(enabled: bool) -> None:
    """Lets the hooks call `_reclaim` on this thread, which must hold no framework's lock.

    Disabling raises what interrupted such a call, as `KeyboardInterrupt`.
    """

def account() -> str:
    """The ledger's `Account` as JSON, with call sites and the largest blocks. It makes no context.

    It looks inside PyTorch's cache. What Numba has queued for freeing is still live in it, and no
    line has its `kept_by`.
    """

def answer(account: str) -> None:
    """Hands over an account with its holders. `_reclaim.explain` does so."""

def failure() -> str | None:
    """The ledger's `Failure` as JSON, for the last request that found no room, if any did."""

def note_search(begins: bool) -> None:
    """Says that this thread begins or ends a search for holders."""

def search_must_end() -> bool:
    """Whether a request that lacks room is waiting for searches to let go of what they have met."""

def end_searches() -> None:
    """Ends other threads' searches, and waits for that."""

def note_reported() -> None:
    """That failure has had its report, so the library prints none at exit."""

def account_text(account: str) -> str:
    """An `Account` in JSON, for people. The users' text in it is escaped."""

def lines_text(card: str) -> str:
    """The table of the lines of a `CardAccount` in JSON, likewise."""

def failure_text(failure: str) -> str:
    """The out-of-memory report of a `Failure` in JSON."""

def ways_out(failure: str) -> str:
    """That report's remedies, as JSON."""

def mark(label: str) -> None:
    """Puts a label into the recording, if there is one. It loads no driver."""

def watch(on: bool) -> None:
    """Starts afresh to follow the blocks that any thread allocates, or stops. Loads no driver."""

def close_watch() -> None:
    """The watch takes no more blocks, and goes on following those that it has."""

def watched() -> str:
    """JSON: for each `card`, the `Line`s that the watch had `at_peak`, and those now `live`."""

def when_idle(action: Callable[[], None], wait_s: float) -> bool:
    """Fences every context, and runs `action` if that completes in time. Says whether it did.

    It does neither during a capture, and no capture begins until `action` has returned. On a
    thread that has no context, a primary one is current meanwhile.
    """

def ever_captured() -> bool:
    """Whether the hooks have seen a capture."""

@final
class Block:
    """Pooled memory, freed when the object is dropped."""

    @property
    def ptr(self) -> int: ...
    @property
    def card(self) -> int: ...
    def free(self) -> None:
        """Frees it now. Later calls, and the drop, do nothing."""

def allocate(nbytes: int) -> Block:
    """At least one byte that every stream may use at once, on the current context's card.

    Rather than grow the pool far for want of blocks that are pending, it waits for the GPU, with
    a time-out. Before it raises `OutOfMemory` it has reclaimed all that it could, on this thread.
    """

@final
class CupyAllocator:
    """CuPy's allocator: `allocator(size)` returns a `MemoryPointer`.

    A block belongs to the stream that was current when it was allocated, and another stream gets
    it only after a context-wide fence. Where a call fails with `Error` for any reason (no room, the
    limit, no current context), or the size is 0, it returns `fallback(size, error)` instead.
    """

    def __new__(
        cls,
        get_current_stream: Callable[[], Any],
        unowned_memory: type,
        memory_pointer: type,
        fallback: Callable[[int, Exception | None], Any],
    ) -> CupyAllocator: ...
    def __call__(self, size: int) -> Any: ...
    def attempt(self, size: int) -> Any:
        """The same with no fallback. It raises as `allocate` does. The size must be at least 1."""

    def used_bytes(self, card: int) -> int:
        """What is live through this allocator, each block rounded up to 512 bytes."""

    def set_limit(self, card: int, nbytes: int) -> None:
        """Caps `used_bytes`. 0 is no limit."""

    def release_captured(self) -> None:
        """Lets go of what streams that have captured keep on the current card."""

@final
class HeapScan:
    """Yields the objects that the collector tracks, and None whenever it has worked for a while.

    `kinds` and `targets` are ids: it then yields only instances of the first, frozen ones too, or
    only what refers to the second. It starts again after a collection, so an object may repeat.
    """

    def __new__(
        cls, *, kinds: list[int] | None = None, targets: list[int] | None = None
    ) -> HeapScan: ...
    def __iter__(self) -> HeapScan: ...
    def __next__(self) -> Any: ...
    @property
    def passed(self) -> list[int]:
        """The ids of referrers that it has left out, as it does all tuples.

        Another thread may be filling one, and would fail if it found a second reference to it.
        """

@final
class IdSet:
    def __contains__(self, identity: int, /) -> bool: ...
    def add(self, identity: int, /) -> None: ...
