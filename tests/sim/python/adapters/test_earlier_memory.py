"""Memory that the program had allocated before it called `install()`."""

import pytest
from surroundings import needs_numba

# Each makes `blocks`, and a `release()` that frees them.
WAYS = {
    "large": """
        blocks = [malloc(100 * MIB), malloc(200 * MIB)]
        def release(): list(map(free, blocks))
    """,
    "small": """
        blocks = [malloc(MIB // 4) for _ in range(1200)]
        def release(): list(map(free, blocks))
    """,
    "the driver's pool": """
        blocks = [ask("cuMemAllocAsync", size(150 * MIB), None) for _ in range(2)]
        def release():
            for block in blocks: call("cuMemFreeAsync", word(block), None)
    """,
    "mapped pages": """
        pinned_on_card_0 = (ctypes.c_int * 8)(1, 0, 1, 0)
        read_write_on_card_0 = (ctypes.c_int * 3)(1, 0, 3)
        start = ask("cuMemAddressReserve", size(300 * MIB), size(0), word(0), word(0))
        blocks = [word(start), word(start + 150 * MIB)]
        for block in blocks:
            page = word(ask("cuMemCreate", size(150 * MIB), pinned_on_card_0, word(0)))
            call("cuMemMap", block, size(150 * MIB), size(0), page, word(0))
            call("cuMemSetAccess", block, size(150 * MIB), read_write_on_card_0, size(1))
            call("cuMemRelease", page)
        def release():
            for block in blocks: call("cuMemUnmap", block, size(150 * MIB))
    """,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_counted_and_binds_the_limit_until_it_is_freed(python, way):
    python.plain(f"""
        import ebbtide
        from accounts import check_sums
        word, size = ctypes.c_uint64, ctypes.c_size_t
        use_card(0)
        {WAYS[way]}
        ebbtide.install(limit="512MiB")
        assert ebbtide.stats().live_bytes == 300 * MIB, ebbtide.stats()
        (line,) = check_sums()["sites"]
        assert line["purpose"] == "allocated before install()", line
        with raises(DriverError, "2"): malloc(300 * MIB)
        release()
        assert ebbtide.stats().live_bytes == 0, ebbtide.stats()
        malloc(300 * MIB)
    """)


FRAMEWORKS = [
    pytest.param("import cupy; make = cupy.ndarray", "CuPy", id="CuPy"),
    pytest.param("import torch; make = torch.Tensor", "PyTorch", id="PyTorch"),
    pytest.param(
        "from numba import cuda; make = lambda size: cuda.device_array(size, 'u1')",
        "Numba",
        id="Numba",
        marks=needs_numba,
    ),
]


@pytest.mark.parametrize(("start", "library"), FRAMEWORKS)
def test_a_frameworks_array_is_named_and_its_cache_is_emptied(python, native_torch, start, library):
    # The search for holders cannot read the stand-in's tensors.
    holders = [] if library == "PyTorch" else ["global `data['weights']`"]
    program = f"""
        {start}
        data = {{"weights": make(64 * MIB)}}
        make(100 * MIB)
        assert taken_mib() == 32 + 164
        import ebbtide
        from accounts import check_sums
        ebbtide.install(limit="128MiB")
        assert taken_mib() == 32 + 64
        card = check_sums()
        assert (card["live_bytes"], card["cached_bytes"]) == (64 * MIB, 0), card
        (line,) = card["sites"]
        assert (line["library"], line["purpose"]) == ({library!r}, "allocated before install()")
        assert [holder["text"] for holder in line["kept_by"]] == {holders}, line
        del data
        assert ebbtide.trim() == 64 * MIB and ebbtide.stats().held_bytes == 0
    """
    assert len(python.plain(program, native_torch).messages) == 1


def test_a_request_that_has_failed_fits_after_install(python):
    python.plain("""
        import cupy, ebbtide, torch
        cupy.ndarray(400 * MIB), torch.Tensor(400 * MIB)
        with raises(DriverError, "2"): malloc(900 * MIB)
        ebbtide.install()
        malloc(900 * MIB)
    """)


def test_install_ends_beside_a_thread_that_keeps_collecting_garbage(python):
    python.plain("""
        import ebbtide, gc, threading
        def collect():
            while not installed.wait(0.001): gc.collect(0)
        use_card(0)
        block, heap, installed = malloc(MIB * 8), [[] for _ in range(3 << 20)], threading.Event()
        threading.Thread(target=collect).start()
        sys.setswitchinterval(0.0005)
        ebbtide.install()
        installed.set()
        assert ebbtide.stats().live_bytes == 8 * MIB
    """)


def test_with_the_gpu_busy_caches_and_queued_frees_go_later(python):
    program = """
        import cupy, ebbtide, torch
        cupy.ndarray(100 * MIB), torch.Tensor(100 * MIB)
        with gpu_busy() as stream:
            block = ask("cuMemAllocAsync", ctypes.c_size_t(100 * MIB), stream)
            call("cuMemFreeAsync", ctypes.c_uint64(block), stream)
            ebbtide.install()
            assert torch.cuda.cache and cupy.get_default_memory_pool().free_bytes()
        eventually(lambda: not torch.cuda.cache and not cupy.get_default_memory_pool().free_bytes())
        ebbtide.trim()
        assert (ebbtide.stats().live_bytes, taken_mib()) == (0, 32)
    """
    python.plain(program, {"EBBTIDE_KEEP": "20ms"})


def test_the_search_for_holders_goes_on_to_the_libraries_for_earlier_memory(python):
    python.plain("""
        import cupy, ebbtide, json
        from accounts import holders
        json.kept = cupy.ndarray(8 * MIB)
        del json
        ebbtide.install()
        assert len(holders()) == 1 and "kept" in holders()[0]["text"], holders()
    """)


@pytest.mark.parametrize(
    ("keeping", "is_kept"),
    [
        ("global graph; graph = capture()", True),
        ("local = capture()", True),
        ("global graphs; graphs = {'step': capture()}", True),
        ("global replay; replay = (lambda graph: lambda: graph)(capture())", True),
        ("global frozen; frozen = [capture()]; gc.freeze()", True),
        ("capture()", False),
    ],
)
@pytest.mark.parametrize("tracked", ["", "1"], ids=["untracked", "tracked"])
def test_cupys_pool_is_not_emptied_under_an_earlier_graph(python, keeping, is_kept, tracked):
    program = f"""
        import cupy, ebbtide
        def capture():
            stream = cupy.cuda.Stream()
            stream.begin_capture()
            cupy.ndarray(8 * MIB)
            return stream.end_capture()
        def main():
            {keeping}
            ebbtide.install()
            ebbtide.trim()
            assert taken_mib() == 32 + {8 if is_kept else 0}
        main()
    """
    python.plain(program, {"STANDIN_TRACKED_GRAPHS": tracked})


def test_a_cache_that_cannot_be_emptied_is_still_named(python):
    python.plain("""
        import cupy, ebbtide
        from accounts import library
        graph, kept, other = cupy.cuda.Graph(), cupy.ndarray(8 * MIB), malloc(200 * MIB)
        cupy.ndarray(100 * MIB)
        ebbtide.install()
        figures = library("CuPy")
        assert (figures["live_bytes"], figures["cached_bytes"]) == (8 * MIB, 100 * MIB), figures
        assert library("unknown")["live_bytes"] == 200 * MIB
    """)


def test_a_context_that_is_not_the_primary_one_is_found(python):
    python.plain("""
        import ebbtide
        on_a_thread(lambda: (ask("cuCtxCreate_v2", 0, 0), ask("cuMemAlloc_v2", 300 * MIB)))
        ebbtide.install()
        (card,) = ebbtide.why()["cards"]
        assert card["live_bytes"] == 300 * MIB and not has_context(0), card
    """)


EXPLICIT_POOL = """
        import ebbtide
        use_card(0)
        pool = ctypes.c_uint64(ask("cuMemPoolCreate", (ctypes.c_int * 22)(1, 0, 1, 0)))
        def from_pool(size): ask("cuMemAllocFromPoolAsync", ctypes.c_size_t(size), pool, None)
"""


def test_an_earlier_pool_of_the_programs_gets_what_ours_has_cached(python):
    python.plain(f"""{EXPLICIT_POOL}
        ebbtide.install()
        block = ask("cuMemAllocAsync", ctypes.c_size_t(700 * MIB), None)
        call("cuMemFreeAsync", ctypes.c_uint64(block), None)
        from_pool(700 * MIB)
        assert ebbtide.stats().forwarded_bytes == 700 * MIB
    """)


def test_the_limit_binds_an_earlier_pool_of_the_programs(python):
    python.plain(f"""{EXPLICIT_POOL}
        ebbtide.install(limit="256MiB")
        with raises(DriverError, "2"): from_pool(512 * MIB)
        from_pool(64 * MIB)
    """)


SILENT_CAPTURES = {
    "CuPy's stream": "kept = cupy.cuda.Stream(); stream = word(kept.ptr)",
    "a blocking stream": "stream = word(ask('cuStreamCreate', 0))",
    "a per-thread stream": "stream = word(2)",
}


@pytest.mark.parametrize("where", SILENT_CAPTURES)
def test_a_capture_that_queues_nothing_meanwhile_survives_and_then_memory_goes_back(python, where):
    python.plain(f"""
        import cupy, ebbtide, torch
        word, array = ctypes.c_uint64, cupy.ndarray(8 * MIB)
        torch.Tensor(100 * MIB)
        {SILENT_CAPTURES[where]}
        call("cuStreamBeginCapture_v2", stream, 0)
        on_a_thread(lambda: (ebbtide.install(), ebbtide.trim()))
        call("cuStreamEndCapture", stream, ctypes.byref(word()))
        assert ebbtide.trim() == 100 * MIB
    """)


def test_destroying_a_blocking_stream_ends_its_earlier_capture(python):
    python.plain("""
        import ebbtide, torch
        torch.Tensor(100 * MIB)
        stream = ctypes.c_uint64(ask("cuStreamCreate", 0))
        call("cuStreamBeginCapture_v2", stream, 0)
        ebbtide.install()
        call("cuStreamDestroy_v2", stream)
        assert ebbtide.trim() == 100 * MIB
    """)


@pytest.mark.parametrize("command", ["why", "trim"])
def test_a_command_notices_that_an_earlier_free_has_finished(python, command):
    python.plain(f"""
        import ebbtide, subprocess
        use_card(0)
        with gpu_busy() as stream:
            block = ask("cuMemAllocAsync", ctypes.c_size_t(100 * MIB), stream)
            call("cuMemFreeAsync", ctypes.c_uint64(block), stream)
            ebbtide.install()
        assert ebbtide.stats().live_bytes == 100 * MIB
        subprocess.run([{str(python.command)!r}, {command!r}, str(os.getpid())], check=True)
        assert ebbtide.stats().live_bytes == 0
    """)
