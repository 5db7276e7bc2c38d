"""The out-of-memory report's advice on `--spill` works when it is followed."""

import re

import pytest

# Under a limit of 256 MiB, the second array is the first that does not fit.
PROGRAM = """
    import cupy, ebbtide
    arrays = [cupy.ndarray(120 * MIB) for _ in range(3)]
    figures = ebbtide.stats()
    assert 0 < figures.spilled_bytes <= figures.peak_spilled_bytes <= figures.moved_out_bytes
    assert figures.shortfall_bytes > 0 < figures.moving_ns
    assert "spilled at most" in ebbtide.why()._repr_html_()
"""


@pytest.mark.parametrize(
    ("spill", "advice"), [(None, "run with --spill"), ("64MiB", "raise --spill to")]
)
def test_the_size_that_it_advises_lets_the_program_end(managed, spill, advice):
    report = managed(PROGRAM, limit="256MiB", spill=spill, status=1).stderr
    size = re.search(rf", or {advice} (\d+GiB)\.", report)
    assert size and "The program needed " not in report, report
    assert "The program needed " in managed(PROGRAM, limit="256MiB", spill=size[1]).messages[-1]


def test_it_does_not_advise_a_spill_where_nothing_is_pooled(python):
    report = python.under_run(PROGRAM, limit="256MiB", pool="none", status=1).stderr
    assert "Nothing more could be reclaimed" in report and "--spill" not in report


def test_it_says_why_an_ample_spill_did_not_help(python):
    program = """
        import cupy
        shared = cupy.ndarray(200 * MIB)
        call("cuIpcGetMemHandle", ctypes.create_string_buffer(64), ctypes.c_uint64(shared.data.ptr))
        handle = ask("cuMemPoolCreate", (ctypes.c_int * 22)(1, 0, 1))
        ask("cuMemAllocFromPoolAsync", ctypes.c_size_t(100 * MIB), ctypes.c_uint64(handle), None)
    """
    report = python.under_run(program, limit="256MiB", spill="1GiB", status=1).stderr
    assert "once they have been shared" in report and "--spill to" not in report
