"""The report names only what the failing code can do without, and `recover()` frees the rest."""

import textwrap

import pytest

FIRST_LINES = """
import cupy, ebbtide
def array(mib=600): return cupy.ndarray(mib * MIB)
def use(*_): return array()
"""


def advice(python, text):
    report = python.under_run(FIRST_LINES + textwrap.dedent(text), status=1).stderr
    assert "failed with" not in report and "could not write" not in report, report
    return report.partition("Nothing more could be reclaimed. ")[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x = array(); print(x.size)\nuse()", "Delete `x` first"),
        ("for _ in range(2):\n x = array()\n print(x.size)", "Delete `x` first"),
        ("def f():\n x = array()\n use()\nf()", "Delete `x` in f() first"),
        ("x = [array()]; y = {1: x}\nuse()", "Delete `x` and delete `y` first"),
        ("x = array(300); y = array(300)\narray(900)", "Delete `x` and delete `y` first"),
        ("x = array()[:9]\nuse()\nprint(x)", "Replace `x` with a copy"),
        ("x = [array()[:9]]; sys.shared = x\nuse()\nprint(x)", "Replace `x[0]` with a copy"),
        ("try: (lambda x: use())(array())\nexcept MemoryError as e: use()", "Leave the `except`"),
    ],
)
def test_what_is_not_needed_again_is_named(python, text, expected):
    assert advice(python, text).startswith(expected)


@pytest.mark.parametrize(
    "text",
    [
        "x = array()\nuse(x)",
        "x = array()\ny = (x,\n  use())",
        "x = array()\nuse()\nprint(x)",
        "x = array()\nfor n in range(2):\n print(x.size)\n y = n\n n and use()",
        "x = [array()]\nfor _ in enumerate(x):\n del _\n use()",
        "x = array()\ntry: use()\nfinally: print(x.size)",
        "def later(): return x\nx = array()\nuse()\nlater()",
        "def f():\n x = array()\n g = lambda: x\n use()\n g()\nf()",
        "x = [array()]\ntrainer = {'model': x}\nuse(trainer)",
        "x = array(); head = x[:9]\nuse()\nprint(x, head)",
        # As if from an earlier cell of a notebook.
        "(lambda: exec('steps = [lambda: x]', globals()))()\nx = array()\nuse()\nsteps[0]()",
        "x = array(100); y = array()\nuse(y)",
    ],
)
def test_what_is_in_use_or_too_small_is_not(python, text):
    assert advice(python, text).startswith("Free some of it first, or run with --spill")


@pytest.mark.parametrize(
    ("keep", "holder"),
    [
        ("json.cache = x", "a library's `json.cache`"),
        ("json.cache = {1: [x[:9]]}", "a library's `json.cache[1][0]`"),
        ("json.JSONEncoder.last = x", "JSONEncoder.last`"),
        ("json.memo = functools.cache([x].pop); json.memo()", "`json.memo`"),
    ],
)
def test_a_name_is_not_to_be_deleted_if_a_library_keeps_the_memory_too(python, keep, holder):
    said = advice(python, f"import functools, json\nx = array()\n{keep}\nuse()")
    assert "elete" not in said and holder in said.partition("is also kept by")[2], said


def test_the_report_says_if_it_had_no_time_for_the_libraries(python):
    text = "from ebbtide._why import advice\nadvice._LIBRARY_SHARE = 0\nx = array()\nuse()"
    said = advice(python, text)
    assert said.startswith("Delete `x` first") and "no time to check" in said, said


def test_another_name_is_given_in_place_of_one_that_a_library_shares(python):
    text = "import json\nx = json.cache = array(400)\ny = array(300)\narray(400)"
    said = advice(python, text)
    assert said.startswith("Delete `y` first") and "also kept" not in said, said


@pytest.mark.parametrize(
    ("interrupted", "expected"),
    [("{1}", "Delete `x` first"), ("{2}", "Delete `x` first"), ("range(99)", "Free some of it")],
)
def test_advice_never_comes_from_an_interrupted_search(python, interrupted, expected):
    text = f"""
        from ebbtide._why import budget
        searches, begin = [], budget.Pace.__init__
        def beginning(pace):
            begin(pace)
            searches.append(None)
            pace.is_interrupted = len(searches) in {interrupted}
        budget.Pace.__init__ = beginning
        x = array()
        use()
    """
    said = advice(python, text)
    assert said.startswith(expected) and ("ended the search" in said) == ("Free" in expected)


def test_why_gives_its_remedies(python):
    text = """
        x = [array(8)]
        x.append(cupy.ndarray(MIB)); y = array(16)[:9]
        text = str(ebbtide.why())
        assert "16.0 MiB  Replace `y` with a copy\\n   8.0 MiB  Delete `x[0]`" in text, text
    """
    python.under_run(FIRST_LINES + textwrap.dedent(text))


def test_recover_frees_what_a_saved_exception_keeps_and_says_what_is_left(managed):
    text = """
        def step():
            batch = array()
            locals()
            use()
        def catching():
            try: step()
            except MemoryError as error: sys.last_value = elsewhere[0] = error
            yield 1
            yield 2
        weights, elsewhere, generator = array(8), [None], catching()
        next(generator)
        result = ebbtide.recover()
        assert result["freed_bytes"] == 600 * MIB and result["released_bytes"] > 500 * MIB, result
        assert result["live_bytes"] == 8 * MIB and not hasattr(sys, "last_value")
        assert next(generator) == 2
        try: step()
        except MemoryError: ebbtide.recover(); use()
    """
    printed = managed(FIRST_LINES + textwrap.dedent(text)).passed_quietly().stdout
    assert printed.startswith("Freed 600.0 MiB") and "8.0 MiB  kept by global `weights`" in printed
