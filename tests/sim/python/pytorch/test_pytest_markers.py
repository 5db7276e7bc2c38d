"""The pytest plug-in follows real tensors, whichever allocator serves them."""

import re

import pytest

from support.junit import verdicts

TESTS = """\
import pytest
from kit import *
pytestmark, kept = [pytest.mark.no_gpu_leaks, pytest.mark.limit_gpu_memory("100MiB")], []
def test_sound():
    for _ in range(3):
        empty(80 * MIB).record_stream(cuda.Stream())
def test_over():
    both = empty(64 * MIB), empty(64 * MIB)
def test_leak():
    kept.append(torch.empty(MIB, device="cuda"))
"""


@pytest.mark.parametrize("env", [{}, {"EBBTIDE_POOL": "none"}], ids=["pooled", "its own"])
def test_tensors_are_judged_one_by_one(torch, tmp_path, env):
    tests, results = tmp_path / "test_it.py", tmp_path / "verdicts.xml"
    tests.write_text(TESTS)
    torch.stock(f"import pytest; pytest.main(['{tests}', '--junitxml={results}'])", env=env)
    found = verdicts(results)
    assert found["test_sound"] == "passed"
    assert found["test_over"].startswith("failure: GPU 0 peaked at 128.0 MiB")
    assert found["test_leak"].startswith("failure: 4.0 MiB was left behind")
    assert re.search(r"PyTorch +test_it.py:10 +kept by .*kept", found["test_leak"])
