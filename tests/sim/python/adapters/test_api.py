"""The public functions."""

import ctypes.util
from importlib.metadata import version

import pytest

import ebbtide


def test_the_public_names():
    public = {name for name in vars(ebbtide) if not name.startswith("_")}
    budget = {"Error", "fits", "install", "limit", "set_limit", "stats", "trim"}
    streaming = {"chunks", "map", "pinned_empty", "reduce", "to_device", "to_host", "upload"}
    assert public == budget | streaming | {"load_ipython_extension", "mark", "recover", "why"}
    assert ebbtide.__version__ == version("ebbtide")


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        ("install(limit='lots')", "ValueError", "lots"),
        ("install(spill=1.5)", "TypeError", "spill must be a whole number"),
        ("install(pool='some')", "ValueError", "pool must be"),
        ("install(pool=True)", "TypeError", "pool must be"),
        ("fits(-1)", "ValueError", "-1"),
        ("fits(True)", "TypeError", "size must be"),
        ("fits(None)", "TypeError", "size must be"),
        ("fits('101%')", "ValueError", "100%"),
        ("set_limit('1GiB', card=1)", "ValueError", "there is no GPU 1"),
        ("stats(-1)", "ValueError", "negative"),
        ("stats('cuda:0')", "TypeError", "card must be"),
        ("limit('').__enter__()", "ValueError", "size"),
    ],
)
def test_bad_arguments(python, call, kind, text):
    python.plain(f"import ebbtide\nwith raises({kind}, {text!r}): ebbtide.{call}").passed_quietly()


def test_install_starts_no_driver_or_thread_and_speaks_once(python):
    program = """
        import ebbtide
        ebbtide.install()
        ebbtide.install(limit="50%")
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
        assert len(os.listdir("/proc/self/task")) == 1
        assert not {"cupy", "jax", "numba", "torch"} & set(sys.modules)
        assert ebbtide.stats().limit_bytes == 512 * MIB
    """
    assert python.plain(program).messages == [
        "ebbtide: managing CuPy, Numba, JAX, PyTorch and RMM once imported (pool: auto)"
    ]


def test_install_says_what_it_came_too_late_for(python):
    managing, backend, option = python.plain("""
        import cupy, ebbtide, jax, torch
        array, jax.started = cupy.cuda.alloc(MIB), True
        ebbtide.install()
        ebbtide.install(pool="all")
        assert jax.start()["allocator"] == "default"
    """).messages
    assert managing == (
        "ebbtide: managing CuPy and PyTorch; Numba and RMM once imported (pool: auto)"
    )
    assert backend.startswith("ebbtide: JAX: its backend has started")
    assert option.startswith("ebbtide: install() came too late to set pool")


def test_with_install_no_message_lands_in_a_file_that_got_descriptor_2(python, tmp_path):
    file = tmp_path / "data"
    child = f"""if True:
        import ctypes, kit
        assert ctypes.CDLL(None).creat({bytes(file)!r}, 0o600) == 2
        import ebbtide
        ebbtide.install()
        kit.use_card(0)
        ebbtide.stats()
    """
    python.plain(f"""
        import subprocess
        closed = ["sh", "-c", 'EBBTIDE_KEEP=bad "$@" 2>&-', "sh"]
        subprocess.run([*closed, sys.executable, "-c", {child!r}], check=True)
    """)
    assert file.read_text() == ""


def test_a_small_limit_or_spill_with_no_unit_is_refused_but_a_small_request_is_not(python):
    python.plain("""
        import ebbtide, pytest
        for size in (8, "8"):
            for name in ("spill", "limit"):
                pytest.raises(ValueError, ebbtide.install, **{name: size}).match("8GiB")
            pytest.raises(ValueError, ebbtide.set_limit, size).match("8GiB")
            assert ebbtide.fits(size)
        assert ebbtide.stats().limit_bytes is None
    """)


def test_install_under_run_only_applies_the_limit(python):
    python.under_run("""
        import ebbtide
        ebbtide.install(limit="256MiB")
        assert ebbtide.stats().limit_bytes == 256 * MIB
    """).passed_quietly()


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="there is a driver")
def test_without_a_driver_install_says_one_line(python):
    (message,) = python.without_driver("""
        import ebbtide
        ebbtide.install(limit="1GiB")
        ebbtide.install()
        assert ebbtide.trim() == 0
        with raises(ebbtide.Error): ebbtide.stats()
    """).messages
    assert "no NVIDIA driver" in message


def test_stats_are_frozen_and_default_to_the_current_card(managed):
    program = """
        import cupy, dataclasses, ebbtide
        use_card(1)
        array = cupy.cuda.alloc(MIB)
        assert ebbtide.stats().live_bytes == ebbtide.stats(1).live_bytes == MIB
        assert on_a_thread(ebbtide.stats).live_bytes == 0 and not has_context(0)
        with raises(dataclasses.FrozenInstanceError): ebbtide.stats().live_bytes = 0
    """
    managed(program, cards=2)


def test_a_temporary_limit_restores_each_cards_own(managed):
    program = """
        import ebbtide
        def limits(): return [ebbtide.stats(card).limit_bytes for card in (0, 1)]
        ebbtide.set_limit("75%", card=1)
        with raises(KeyError), ebbtide.limit(128 * MIB):
            with ebbtide.limit(None, card=0):
                assert limits() == [None, 128 * MIB]
            assert limits() == [128 * MIB] * 2
            raise KeyError
        assert limits() == [None, 768 * MIB]
    """
    managed(program, cards=2)


@pytest.mark.parametrize("way", ["under_run", "installed", "plain"])
def test_fits_counts_and_trim_empties_a_frameworks_cache(python, way):
    getattr(python, way)("""
        import ebbtide, torch
        tensor = torch.Tensor(700 * MIB)
        assert not ebbtide.fits("70%")
        del tensor
        assert ebbtide.fits("70%") and free_mib() < 400
        assert ebbtide.trim() == 700 * MIB and free_mib() > 900
        assert ebbtide.trim() == 0
    """)


def test_memory_goes_back_at_the_end_of_a_cell_but_not_into_a_capture(python):
    program = """
        from types import SimpleNamespace as Namespace
        handlers = {}
        shell = Namespace(events=Namespace(register=handlers.__setitem__), showtraceback=print)
        sys.modules["IPython"] = Namespace(get_ipython=lambda: shell)
        import ebbtide
        ebbtide.install()
        import cupy, torch
        arrays = torch.Tensor(300 * MIB), cupy.cuda.alloc(300 * MIB)
        stream = cupy.cuda.Stream()
        stream.begin_capture()
        del arrays
        handlers["post_run_cell"](None)
        stream.end_capture()
        assert free_mib() < 500
        handlers["post_run_cell"](None)
        assert free_mib() > 900
    """
    python.plain(program, {"EBBTIDE_KEEP": "1s"})
