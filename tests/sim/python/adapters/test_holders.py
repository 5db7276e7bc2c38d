"""What `why()` says keeps an array alive, and that looking disturbs nothing."""

import textwrap

import pytest

from support.wheel import COMMAND

FIRST_LINES = """
import collections, functools, weakref
import cupy, ebbtide
from accounts import holders, kept_by
def array(mib=8): return cupy.ndarray(mib * MIB)
"""


@pytest.fixture
def check(python):
    return lambda program: python.under_run(FIRST_LINES + textwrap.dedent(program)).passed_quietly()


def test_a_global_is_named_with_the_bytes_that_it_keeps(managed):
    managed(
        FIRST_LINES
        + "data = array()\n"
        + "assert kept_by('global', 'global `data`', 'Delete `data`')['kept_bytes'] == 8 * MIB"
    )


def test_a_path_is_the_expression_that_leads_there(check):
    check("""
        class Plain: pass
        class Slotted: __slots__ = ("unset", "slot")
        def named(path): kept_by("global", f"global `{path}`", f"Delete `{path}`")

        x = {"train": [0, (array(),)]}; named("x['train'][1][0]")
        x = {(1, "a"): collections.deque([array()])}; named("x[1, 'a'][0]")
        x = collections.OrderedDict({Plain(): array()}); named("x[...]")
        x = Plain(); x.inner = Slotted(); x.inner.slot = array(); named("x.inner.slot")
        x = Plain(); vars(x)["not a name"] = array(); named("x.__dict__['not a name']")
        x = functools.partial(print, array()); named("x.args[0]")
        x = (lambda held: lambda: held)(array()); named("x.__closure__[0].cell_contents")
        x = lambda default=array(): None; named("x.__defaults__[0]")
        x = None; Plain.shared = array(); named("Plain.shared")
    """)


def test_where_no_expression_leads_the_container_is_named(check):
    check("""
        x = {array()}
        kept_by("global", "global `x` (a `set`)", "Clear `x`")
        x = functools.cache(array); x()
        kept_by("global", "global `x` (a `_lru_cache_wrapper`)", "Run `x.cache_clear()`")
        def batches():
            batch = array()
            yield
        x = batches(); next(x)
        kept_by("global", "global `x`, through `batch` in batches() at program.py:*", "Delete `x`")
    """)


def test_an_array_that_the_collector_does_not_track_is_found(check):
    check("""
        import numpy
        x = numpy.empty(1, object)
        x[0] = {"a": array()}
        for each in (x[0], x[0]["a"]):
            ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(each))
        del each
        kept_by("global", "global `x` (a `ndarray`)", "Delete `x`")
    """)


def test_every_name_that_has_to_go_is_given(check):
    check("""
        def look(argument):
            kept_by("global", "global `a` and global `b[0]`", "Delete `a` and delete `b[0]`")
        a = array(); b = [a]
        look(a)
    """)


def test_a_global_of_another_module_has_its_module_in_front(check, tmp_path):
    (tmp_path / "loading.py").write_text("")
    check("""
        import json, loading
        loading.cache = array()
        kept_by("global", "global `loading.cache`", "Delete `loading.cache`")
        json.cache, loading.cache = loading.cache, None
        kept_by("library", "a library's `json.cache`", None)
    """)


def test_locals_are_found_on_any_thread(check):
    check("""
        def main(shared=None):
            shared = array()
            kept_by("local", "local `shared` in main() at program.py:*", "Delete `shared`")
            return lambda: shared
        main()

        made, done = threading.Event(), threading.Event()
        def work():
            batch = array()
            made.set(); done.wait()
        threading.Thread(target=work, name="loader", daemon=True).start()
        made.wait()
        text = "local `batch` in work() at program.py:*, on thread loader"
        kept_by("local", text, "Delete `batch`")
        done.set()
    """)


def test_a_slice_is_named_with_all_that_it_keeps(check):
    check("""
        head = array(64)[:1024]
        text = "global `head`, a view of 1.0 KiB"
        assert kept_by("view", text, "Replace `head` with a copy")["kept_bytes"] == 64 * MIB

        head = array(64)
        parts, head = [head[n * MIB : (n + 1) * MIB] for n in range(64)], None
        assert holders()[0]["kind"] == "global"
    """)


def test_a_saved_exception_is_named_with_its_frame_and_variable(check):
    check("""
        def step(weights=None):
            activations = array()
            raise MemoryError
        through = ", through `activations` in step() at program.py:*"
        try:
            step()
        except MemoryError:
            text = "the MemoryError that is being handled" + through
            kept_by("exception", text, "Leave the `except` block")
            errors = [sys.exc_info()[1]]
        text = "the MemoryError saved in global `errors[0]`" + through
        kept_by("exception", text, "Delete `errors[0]`")
        errors = errors[0].__traceback__
        kept_by("exception", "the traceback saved in global `errors`" + through, "Delete `errors`")
    """)


def test_an_exception_is_not_blamed_for_what_a_running_function_holds(check):
    check("""
        def step(model): raise MemoryError
        def main():
            global saved
            model = {"weights": array()}
            try: step(model)
            except MemoryError as error: saved = error
            assert [each["kind"] for each in holders()] == ["local"]
        main()
    """)


def test_a_cycle_is_named_and_not_collected(check):
    check("""
        gc.disable()
        Cycle(array())
        for _ in range(2):
            kept_by("cycle", "a reference cycle, as `Cycle.payload`", "Run `gc.collect()`")
        assert not gc.isenabled()
        gc.collect()
        assert holders() == []
    """)


def test_what_only_native_code_holds_is_not_called_garbage(check):
    check("""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([array()]))
        kept_by("native", "native code or an unfinished expression, as `list[0]`", None)
    """)


def test_the_plan_cache_is_named(check):
    check("""
        Node = type("_Node", (), {"__module__": "cupy.fft._cache"})
        cupy.plans.append(Node())
        cupy.plans[0].work_area = cupy.cuda.alloc(MIB)
        remedy = "Run `cupy.fft.config.get_plan_cache().clear()`"
        kept_by("plan_cache", "CuPy's FFT plan cache", remedy)
    """)


def test_more_small_blocks_than_the_account_lists_add_up(check):
    check("""
        losses = [cupy.ndarray(4) for _ in range(6000)]
        holder = kept_by("global", "global `losses` (6,000 arrays)", "Clear `losses`")
        assert holder["kept_bytes"] == 6000 * 512
    """)


def test_no_code_of_the_program_runs(check):
    check("""
        calls = []
        def trap(*_): calls.append(sys._getframe(1)); raise RuntimeError
        names = "getattribute getattr repr str eq hash iter len bool getitem instancecheck".split()
        traps = {f"__{name}__": trap for name in names}
        traps |= {name: property(trap) for name in ("__class__", "__name__", "data", "size")}
        Meta = type("Meta", (type,), traps)
        def hostile(*bases): return Meta("Hostile", bases, traps)
        class Key:
            __repr__ = __str__ = trap

        inner, x = object.__new__(hostile(cupy.ndarray)), array()
        for name in ("data", "size", "dtype"):
            vars(cupy.ndarray)[name].__set__(inner, getattr(x, name))
        x = hostile(list)([hostile(dict)({Key(): hostile()()})])
        object.__setattr__(*dict.values(list.__getitem__(x, 0)), "field", inner)
        del inner
        error = hostile(Exception)()
        sys.modules["lazy"] = hostile(type(sys))("lazy")
        kept_by("global", "global `x[0][...].field`", "Delete `x[0][...].field`")
        assert not calls, calls
        del sys.modules["lazy"]
    """)


def test_looking_keeps_nothing_alive_and_leaves_frames_alone(check):
    check("""
        def main():
            snapshot = locals()
            data = array()
            gone = weakref.ref(data)
            account = ebbtide.why()
            assert "data" not in snapshot
            del data
            assert gone() is None
        def without_snapshot():
            data = array()
            gone = weakref.ref(data)
            on_a_thread(ebbtide.why)
            del data
            assert gone() is None
        def returning():
            data = array()
            return ebbtide.why(), weakref.ref(data)
        gc.disable()
        main(); without_snapshot()
        assert returning()[1]() is None
    """)


def test_a_heap_too_large_to_search_starves_nothing_and_is_reported(check):
    check("""
        from ebbtide._why import holders as search
        search.WORK_S = 0.2
        gc.disable()
        huge = [[] for _ in range(2_000_000)]
        near = {"a": [array()]}
        huge[-1].append(array())
        account = ebbtide.why()
        texts = [each["text"] for line in account["cards"][0]["sites"] for each in line["kept_by"]]
        assert texts == ["global `near['a'][0]`"], texts
        assert search.GAVE_UP in account["notes"]
    """)


def test_a_busy_thread_is_not_disturbed(check):
    check("""
        Cycle(array())
        gc.disable()
        errors, stop = [], threading.Event()
        def churn():
            try:
                while not stop.is_set():
                    data = {n: array(1) for n in range(8)}
                    tuple(time.sleep(0) for _ in range(50))
            except BaseException as error:
                errors.append(error)
        thread = threading.Thread(target=churn); thread.start()
        try:
            notes = [note for _ in range(5) for note in ebbtide.why()["notes"]]
        finally:
            stop.set(); thread.join()
        assert not errors and not [note for note in notes if "failed" in note], (errors, notes)
    """)


def test_a_cycle_is_named_where_libraries_have_too_much_to_search(check):
    check("""
        from ebbtide._why import holders as search
        search.Roots.of_libraries = lambda *_, **__: 1 / 0
        gc.disable()
        Cycle([({"x": (array(),)},) for _ in range(100)])
        kept_by("cycle", "a reference cycle, as `Cycle.payload` (100 arrays)", "Run `gc.collect()`")
    """)


def test_an_array_from_before_the_heap_was_frozen_is_found_in_a_library(check):
    check("""
        cupy.plans.append(array())
        gc.freeze()
        kept_by("library", "a library's `cupy.plans[0]`", None)
    """)


@pytest.mark.parametrize("prepare", ["pass", "gc.freeze()"])
def test_a_cycle_that_a_library_refers_to_is_no_garbage(check, prepare):
    check(f"""
        gc.disable()
        {prepare}
        cupy.plans.append(Cycle(array()))
        kept_by("library", "a library's `cupy.plans[0].payload`", None)
    """)


def test_a_shell_outside_site_packages_is_not_the_users_code(check):
    check("""
        shell = {"__name__": "IPython.core", "__file__": "/checkout/IPython/core.py"}
        exec("def run(cell, *state): cell()", shell)
        data = array()
        shell["run"](lambda: kept_by("global", "global `data`", "Delete `data`"), data)
    """)


def test_libraries_are_not_searched_for_memory_that_no_array_refers_to(check):
    check("""
        from ebbtide._why import holders as search
        search.Roots.of_libraries = lambda *_, **__: 1 / 0
        data, only_in_native_code = array(), malloc(MIB)
        kept_by("global", "global `data`", "Delete `data`")
        notes = ebbtide.why()["notes"]
        assert not [note for note in notes if "search" in note], notes
    """)


def test_everything_is_found_beside_a_busy_thread_with_no_pass_that_would_stall_it(check):
    check("""
        from ebbtide._why import account
        account.TIMEOUT_S = 50
        gc.disable()
        data, dropped = array(), Cycle(array())
        cupy.plans.append(array())
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([array()]))
        del dropped
        def spin():
            while True:
                time.sleep(0.001), sum(range(10_000))
        passes = []
        sys.addaudithook(lambda event, _: event in WHOLE_HEAP and passes.append(event))
        WHOLE_HEAP = ("gc.get_objects", "gc.get_referrers")
        threading.Thread(target=spin, daemon=True).start()
        found = holders()
        assert {it["kind"] for it in found} == {"global", "library", "cycle", "native"}, found
        assert not passes
    """)


def test_a_scan_of_the_heap_misses_nothing_whatever_happens_between_its_steps(check):
    check("""
        from ebbtide._native import HeapScan
        class Sought: pass
        gc.disable()
        long_run = [[] for _ in range(20_000)]
        for between in (gc.collect, lambda: gc.collect(0), lambda: gc.collect(1), gc.freeze):
            sought, dropped = [], []
            for generation in (2, 1, 0, None):
                for _ in range(20):
                    sought.append(Sought())
                    dropped += ([] for _ in range(1000))
                generation is None or gc.collect(generation)
            found, pauses = set(), 0
            for each in HeapScan(kinds=[id(Sought)]):
                found.add(id(each))
                pauses += each is None
                if len(found) == 10 and dropped:
                    dropped.clear()
                    between()
            assert found >= set(map(id, sought)), between
            assert pauses
    """)


def test_a_list_that_native_code_is_still_filling_is_left_alone(check):
    check("""
        ctypes.pythonapi.PyList_New.restype = ctypes.c_void_p
        unfinished = ctypes.c_void_p(ctypes.pythonapi.PyList_New(ctypes.c_ssize_t(2)))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([array()]))
        kept_by("native", "native code or an unfinished expression, as `list[0]`", None)
    """)


def test_what_the_program_does_to_the_collector_during_a_search_stands(check):
    check("""
        from ebbtide._why import holders as search
        data, usual, follow = array(), gc.get_threshold(), search.Walk.follow
        def meanwhile(action):
            search.Walk.follow = lambda *all: (on_a_thread(action), follow(*all))[1]
            kept_by("global", "global `data`", "Delete `data`")
        meanwhile(gc.disable)
        assert not gc.isenabled() and gc.get_threshold() == usual
        meanwhile(lambda: gc.set_threshold(12345))
        assert gc.get_threshold() == (12345, *usual[1:])
    """)


@pytest.mark.parametrize("asker", ["ebbtide.why()", "from_outside()"])
@pytest.mark.parametrize("request_", ["array(600)", "malloc(600 * MIB)"])
def test_a_request_gets_what_the_program_has_dropped_during_a_search(check, asker, request_):
    check(f"""
        import subprocess
        from ebbtide._why import holders as search
        def from_outside():
            command = [{str(COMMAND)!r}, "why", str(os.getpid())]
            return subprocess.run(command, capture_output=True, text=True).stdout
        data, has_met, flush, answers = array(600), threading.Event(), search.Census.flush, []
        def lingering(census, graphs, budget):
            has_met.set()
            while budget.left_s() > 0:
                pass
            flush(census, graphs, budget)
        search.Census.flush = lingering
        thread = threading.Thread(target=lambda: answers.append(str({asker})))
        thread.start(); has_met.wait()
        del data
        {request_}
        thread.join()
        assert "600.0 MiB" in answers[0] and "kept by global `data`" in answers[0], answers
    """)
