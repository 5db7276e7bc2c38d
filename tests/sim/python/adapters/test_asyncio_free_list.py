"""Early releases of Python 3.12, as in Ubuntu 24.04, list dead objects as referents of `_asyncio`.

To take a reference to one corrupts its free list, and the next collection then never ends.
"""

import importlib.util
from pathlib import Path

import pytest

from support import conda
from support.processes import run

SEARCHES = {
    "for_a_graph": "assert not heap_scan.has_instance(type('Graph', (), {}))",
    "for_holders": """
with holders.searching(30) as budget:
    search = walk.Walk(lambda *found: None)
    search.exclude(roots.Roots(None, budget.pace).excluded)
    assert heap_scan.follow_orphans(search, budget)
""",
}


@pytest.mark.parametrize("search", SEARCHES)
def test_garbage_can_be_collected_after_an_await_and_a_search(search, tmp_path):
    (tmp_path / "ebbtide").symlink_to(Path(importlib.util.find_spec("ebbtide").origin).parent)
    program = f"""
import asyncio, gc
from ebbtide import _library
from ebbtide._why import heap_scan, holders, roots, walk
_library.load()
asyncio.run(asyncio.sleep(0.001))
{SEARCHES[search]}
gc.collect()
print("ok")
"""
    python = conda.environment("python=3.12.3") / "bin/python"
    run([python, "-c", program], {"PYTHONPATH": str(tmp_path)}, timeout_s=60).passed()
