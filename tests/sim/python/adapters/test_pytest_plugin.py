"""The markers under plain `pytest`, with the simulated driver installed as a real one would be."""

import re
import sys
import textwrap

import pytest
from surroundings import STANDINS

from support import GIB
from support.junit import verdicts
from support.processes import TIMEOUT_S
from support.wheel import PACKAGE, launcher

PRELUDE = """\
import pytest
from kit import *
limit, no_leaks = pytest.mark.limit_gpu_memory, pytest.mark.no_gpu_leaks
"""
# The stand-ins load the driver as they are imported.
FRAMEWORKS = """\
import cupy, torch
alloc, kept = cupy.cuda.alloc, []
"""


class Suite:
    """Runs one file of tests, with strict markers and with every warning an error."""

    def __init__(self, pytester):
        self.pytester = pytester

    def __call__(self, tests, *options, command=(sys.executable, "-m", "pytest"), first=FRAMEWORKS):
        self.file = self.pytester.makepyfile(test_it=PRELUDE + first + textwrap.dedent(tests))
        strictly = ("--strict-markers", "-Werror", "--junitxml=verdicts.xml")
        self.result = self.pytester.run(*command, *strictly, *options, timeout=TIMEOUT_S)
        found = verdicts(self.pytester.path / "verdicts.xml")
        return {name.removeprefix("test_"): verdict for name, verdict in found.items()}

    def line(self, remark):
        lines = enumerate(self.file.read_text().splitlines(), 1)
        (number,) = (number for number, line in lines if line.endswith(f"# {remark}"))
        return f"test_it.py:{number}"


@pytest.fixture
def suite(pytester, monkeypatch, native_torch):
    driver = pytester.mkdir("driver")
    (driver / "libcuda.so.1").symlink_to(PACKAGE / "lib/libebbtide_sim.so")
    variables = {
        "LD_LIBRARY_PATH": driver,
        "EBBTIDE_SIM_CARDS": f"{GIB},{GIB}",
        "PYTHONPATH": STANDINS,
        "PYTHONDONTWRITEBYTECODE": 1,
        # Other plug-ins are slow to load, and zarr's imports CuPy.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
        "PYTEST_ADDOPTS": "-p ebbtide",
    }
    for name, value in (variables | native_torch).items():
        monkeypatch.setenv(name, str(value))
    return Suite(pytester)


def rows(verdict):
    return [" ".join(line.split()) for line in verdict.splitlines()]


def kinds(found):
    return {name: verdict.partition(":")[0] for name, verdict in found.items()}


def test_a_peak_over_the_limit_fails_with_the_lines_that_made_it(suite):
    found = suite("""
        @limit("100MiB")
        def test_over():
            alloc(90 * MIB)
            weights = alloc(64 * MIB)  # weights
            for _ in range(3):
                [alloc(16 * MIB) for _ in range(3)]  # parts
            del weights
            alloc(8 * MIB)

        @limit(size=100 * MIB)
        def test_exactly():
            for _ in range(5):
                alloc(100 * MIB)

        @limit("10%")
        def test_on_another_thread_and_card():
            on_a_thread(lambda: (use_card(1), alloc(200 * MIB)))

        @limit("100MiB")
        def test_each_card_has_the_limit():
            first = alloc(80 * MIB)
            on_a_thread(lambda: (use_card(1), alloc(80 * MIB)))

        @limit("100MiB")
        def test_a_cache_counts_only_as_far_as_it_is_used():
            for _ in range(3):
                torch.cuda.Tensor(80 * MIB)
    """)
    assert rows(found.pop("over")) == [
        "failure: GPU 0 peaked at 112.0 MiB, 12.0 MiB over the limit of 100.0 MiB",
        f"64.0 MiB live CuPy {suite.line('weights')}",
        f"48.0 MiB live CuPy {suite.line('parts')} 3 blocks",
    ]
    assert found.pop("on_another_thread_and_card").startswith("failure: GPU 1 peaked at 200.0 MiB")
    assert set(found.values()) == {"passed"}
    suite.result.assert_outcomes(passed=3, failed=2)


def test_a_leak_fails_with_its_line_and_what_keeps_it(suite):
    found = suite("""
        @no_leaks
        @pytest.mark.parametrize("size_mib", [32, 8])
        def test_leak(size_mib):
            temporary = alloc(64 * MIB)
            kept.append(alloc(size_mib * MIB))  # leak

        @no_leaks
        def test_many_small_ones():
            for _ in range(5000):
                alloc(512)
            kept.extend(alloc(512) for _ in range(3))  # small

        @no_leaks
        def test_never_freed():
            malloc(2 * MIB)

        @no_leaks
        def test_freeing_an_older_block_hides_nothing():
            kept[0] = alloc(MIB)
    """)
    for size in (32, 8):
        headline, line = rows(found[f"leak[{size}]"])
        assert headline == f"failure: {size}.0 MiB was left behind on GPU 0"
        assert line.startswith(f"{size}.0 MiB live CuPy {suite.line('leak')} kept by global")
        assert "`test_it.kept" in line
    assert f"CuPy {suite.line('small')} 3 blocks" in rows(found["many_small_ones"])[1]
    suite.result.assert_outcomes(failed=5)


def test_what_is_not_the_tests_doing_or_is_on_its_way_out_is_no_leak(suite, programs, monkeypatch):
    library = programs.build("sites/torch", "-shared", "-fPIC", name="libtorch_cuda.so")
    monkeypatch.setenv("WITH_WORK_SPACE", str(library))
    handles = programs.build("sites/torch", "-shared", "-fPIC", name="libcudnn.so")
    monkeypatch.setenv("WITH_HANDLE", str(handles))
    suite("""
        pytestmark = [no_leaks, limit("20MiB")]
        at_import = alloc(100 * MIB)

        @pytest.fixture(scope="session")
        def data():
            return alloc(100 * MIB)

        @pytest.fixture
        def model():
            yield {"weights": alloc(100 * MIB)}
            kept.append(alloc(100 * MIB))

        def test_fixtures(data, model):
            model["gradients"] = alloc(16 * MIB)

        class TestClass:
            def test_an_attribute(self):
                self.array = alloc(16 * MIB)

        def test_garbage():
            gc.disable()
            Cycle(alloc(16 * MIB))

        def test_an_exception_that_was_expected():
            array = alloc(16 * MIB)
            with pytest.raises(ZeroDivisionError) as caught:
                1 / 0

        def test_a_free_that_is_pending():
            with gpu_busy():
                alloc(16 * MIB)

        def test_a_frameworks_cache():
            torch.cuda.Tensor(16 * MIB)

        def test_an_fft_plan():
            cupy.plans.append(alloc(16 * MIB))

        def test_a_work_space():
            ctypes.CDLL(os.environ["WITH_WORK_SPACE"]).matmul(32 * MIB)

        def test_a_handle():
            ctypes.CDLL(os.environ["WITH_HANDLE"]).empty(4 * MIB)

        def test_a_new_context():
            on_a_thread(lambda: use_card(1))
    """)
    suite.result.assert_outcomes(passed=10)


@pytest.mark.parametrize("options", [[], ["-p", "xdist", "-n", "2"]], ids=["alone", "xdist"])
def test_a_tests_own_verdict_comes_first_and_markers_are_inherited(suite, options):
    tests = """
        import unittest
        pytestmark = [no_leaks, limit("10MiB")]

        def leak(size_mib=1):
            kept.append(alloc(size_mib * MIB))

        def test_own_failure():
            leak(20)
            assert False, "its own"

        def test_own_skip():
            leak(20)
            pytest.skip("its own")

        @pytest.fixture
        def broken_before():
            raise RuntimeError("its own")

        @pytest.fixture
        def broken_after():
            yield []
            raise RuntimeError("its own")

        def test_own_setup(broken_before):
            pass

        def test_own_teardown(broken_after):
            broken_after.append(alloc(MIB))

        @pytest.mark.xfail(strict=True, reason="known")
        @pytest.mark.parametrize("size_mib", [1, 20])
        def test_known(size_mib):
            leak(size_mib)

        @limit("50MiB")
        class TestRoomier:
            def test_within(self):
                alloc(40 * MIB)

            def test_leaking(self):
                leak()

        class TestCase(unittest.TestCase):
            def test_own_assertion(self):
                leak(20)
                self.fail("its own")

            def test_too_much(self):
                alloc(20 * MIB)

            def test_attribute(self):
                self.array = alloc(MIB)
    """
    found = suite(tests, *options)
    assert kinds(found) == {
        "own_failure": "failure",
        "own_skip": "skipped",
        "own_setup": "error",
        "own_teardown": "error",
        "known[1]": "skipped",
        "known[20]": "skipped",
        "within": "passed",
        "leaking": "failure",
        "own_assertion": "failure",
        "too_much": "failure",
        "attribute": "passed",
    }
    for name in filter(lambda name: name.startswith("own_"), found):
        assert "its own" in found[name] and "on GPU" not in found[name], found[name]
    assert "left behind" in found["leaking"] and "over the limit" in found["too_much"]


def test_jax_with_its_own_allocator_gives_no_false_pass(suite):
    found = suite("""
        import jax
        from types import SimpleNamespace
        figures = {"bytes_in_use": 0, "num_allocs": 1}
        device = SimpleNamespace(local_hardware_id=0, memory_stats=lambda: figures)
        jax.bridge._backends = {"cuda": SimpleNamespace(local_devices=lambda: [device])}
        jax.started = True
        pytestmark = limit("1GiB")

        def test_with_jax():
            figures["num_allocs"] += 1

        def test_without():
            alloc(MIB)
    """)
    assert found["with_jax"].startswith("failure: JAX's arrays cannot be checked")
    assert found["without"] == "passed"


def test_a_marker_that_a_fixture_adds_counts(suite):
    found = suite("""
        @pytest.fixture
        def strict(request):
            request.applymarker(no_leaks)
            return []

        def test_leak(strict):
            kept.append(alloc(MIB))

        def test_kept_by_a_fixture(strict):
            strict.append(alloc(MIB))
    """)
    assert found["leak"].startswith("error: ") and "1.0 MiB was left behind" in found["leak"]
    assert found["kept_by_a_fixture"] == "passed"


def test_other_hooks_still_find_the_fixtures_of_such_a_test(suite):
    suite.pytester.makeconftest("""
        def pytest_runtest_makereport(item):
            assert item.funcargs["tmp_path"]
    """)
    found = suite("""
        @pytest.fixture
        def strict(request):
            request.applymarker(no_leaks)

        def test_sound(strict, tmp_path):
            alloc(MIB)
    """)
    assert found == {"sound": "passed"}


def test_the_limit_of_a_parameter_or_a_subclass_wins(suite):
    found = suite("""
        @limit("30MiB")
        @pytest.mark.parametrize("size_mib", [
            pytest.param(20, marks=limit("10MiB")), 25, pytest.param(40, marks=limit("50MiB"))
        ])
        def test_size(size_mib):
            alloc(size_mib * MIB)

        @limit("30MiB")
        class Base:
            def test_inherited(self):
                alloc(20 * MIB)

        @limit("10MiB")
        class TestTighter(Base): pass
    """)
    assert kinds(found) == {
        "size[20]": "failure",
        "size[25]": "passed",
        "size[40]": "passed",
        "inherited": "failure",
    }


def test_it_works_under_run_beside_a_recording(suite):
    tests = """
        @no_leaks
        def test_leak():
            kept.append(alloc(MIB))

        def test_afterwards():
            kept.append(alloc(2 * MIB))
    """
    command = [*launcher("--record", "run.ebbtide"), sys.executable, "-m", "pytest"]
    assert kinds(suite(tests, command=command)) == {"leak": "failure", "afterwards": "passed"}
    report = suite.pytester.run(launcher()[0], "report", "run.ebbtide").stdout.str()
    assert re.search(r"2\.0 MiB.*CuPy.*test_it.py", report), report


def test_a_bad_marker_fails_its_test_alone_and_says_why(suite):
    found = suite("""
        @limit("lots")
        def test_word(): pass

        @limit(1.5)
        def test_fraction(): pass

        @limit
        def test_nothing(): pass

        @no_leaks("1MiB")
        def test_argument(): pass

        @limit("1GiB")
        def test_good(): pass
    """)
    assert re.match(r"failure: limit_gpu_memory: .*lots.*like 8GiB", found["word"])
    assert found["fraction"].endswith('or text like "8GiB" or "50%", not 1.5')
    assert found["nothing"].endswith('takes one size, as in limit_gpu_memory("1GiB")')
    assert found["argument"] == "failure: no_gpu_leaks takes no arguments"
    suite.result.assert_outcomes(passed=1, failed=4)


def test_with_no_driver_marked_tests_just_run(suite, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    tests = """
        @no_leaks
        @limit("50%")
        def test_on_the_cpu(): pass
    """
    assert suite(tests, first="") == {"on_the_cpu": "passed"}


def test_with_ebbtide_disabled_marked_tests_just_run(suite, monkeypatch):
    monkeypatch.setenv("EBBTIDE_DISABLE", "1")
    found = suite("""
        @no_leaks
        @limit("1MiB")
        def test_unchecked():
            kept.append(alloc(8 * MIB))
    """)
    assert found == {"unchecked": "passed"}


def test_a_run_that_selects_no_marked_test_loads_nothing(suite):
    tests = """
        def test_plain(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("ebbtide")
            assert not [name for name in sys.modules if name.startswith("ebbtide")]
            with open("/proc/self/maps") as maps:
                assert "libebbtide" not in maps.read()

        @no_leaks
        def test_marked(): pass
    """
    assert suite(tests, "-k", "plain", first="") == {"plain": "passed"}
    assert "ebbtide:" not in suite.result.stderr.str()


def test_pytest_finds_it_and_does_not_warn_if_ebbtide_was_imported_first(suite, monkeypatch):
    monkeypatch.delenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD")
    monkeypatch.delenv("PYTEST_ADDOPTS")
    command = (sys.executable, "-c", "import ebbtide, pytest; exit(pytest.main())")
    assert suite("@no_leaks\ndef test_marked(): pass", command=command) == {"marked": "passed"}
