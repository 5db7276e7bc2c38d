"""`why()`, `mark()`, and what Python adds to the library's account."""

import json
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest
from surroundings import STANDINS, needs_numba

TESTS = Path(__file__).parents[3]
FIRST_LINES = "import cupy, ebbtide\nfrom accounts import *\n"


def program(text):
    return FIRST_LINES + textwrap.dedent(text)


def test_the_result_is_data_and_text_and_a_table(python):
    text = """
        import json
        data = {"<b>\\x1b[2J$": cupy.ndarray(8 * MIB)}
        account = ebbtide.why()
        assert json.loads(json.dumps(account)) == account
        (line,) = account["cards"][0]["sites"]
        assert (line["library"], line["live_bytes"]) == ("CuPy", 8 * MIB), line
        assert line["place"]["file"] == __file__, line
        assert str(account) == repr(account) and "kept by global `data['<b>" in str(account)
        page = account._repr_html_()
        assert "<td" in page and "data[&#x27;&lt;b&gt;" in page and "8.0 MiB" in page
        assert "\\x1b" not in page + str(account)

        source = line | {"name": "solve", "what": "local memory", "context_bytes": 5 * MIB}
        overhead = {"cause": "first launches", "context_bytes": 7 * MIB, "sources": [source]}
        account["cards"][0]["context"] = [overhead]
        page = account._repr_html_()
        assert "local memory for <code>solve</code>" in page and "2.0 MiB" in page, page
    """
    assert python.under_run(program(text)).passed_quietly().stdout == "ok\n"


def test_a_call_whose_result_is_thrown_away_prints_it(python):
    text = """
        data = cupy.ndarray(MIB)
        def unused(): ebbtide.why()
        def returned(): return ebbtide.why()
        ebbtide.why()
        unused()
        returned()
        print(ebbtide.why())
        if ebbtide.why(): pass
    """
    assert python.under_run(program(text)).stdout.count("kept by global `data`") == 3


def test_asking_before_any_use_of_the_gpu_makes_no_context(managed):
    managed(program("assert ebbtide.why()['cards'] == [] and not has_context(0)"))


def test_asking_with_no_driver_is_an_error_but_marking_is_not(python):
    python.without_driver("""
        import ebbtide
        with raises(ebbtide.Error, "no NVIDIA driver"): ebbtide.why()
        ebbtide.mark("step")
    """)


def test_importing_the_package_does_not_load_the_search():
    check = "import sys, ebbtide; sys.exit('ebbtide._why.walk' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_asking_during_a_capture_leaves_it_valid(managed):
    text = """
        data, stream = cupy.ndarray(MIB), cupy.cuda.Stream()
        stream.begin_capture(0)
        kept_by("global", "global `data`", "Delete `data`")
        stream.end_capture()
    """
    managed(program(text))


def test_a_mark_takes_any_text_and_nothing_else(managed):
    text = """
        for label in ("step 1", "", "a\\0b", "\\udc80"):
            assert ebbtide.mark(label) is None
        with raises(TypeError, "label must be text, not 7"): ebbtide.mark(7)
    """
    managed(program(text))


@needs_numba
@pytest.mark.parametrize("pool", ["none", "auto"])
def test_numbas_arrays_have_holders_and_its_queue_of_frees_is_not_live(managed, pool):
    text = """
        from numba import cuda
        head = cuda.device_array(64 * MIB, "u1")[:1024]
        cuda.device_array(16 * MIB, "u1")
        holder = kept_by("view", "global `head`, a view of 1.0 KiB", "Replace `head` with a copy")
        card = check_sums()
        assert holder["kept_bytes"] == card["live_bytes"] == 64 * MIB, card
        assert card["held_bytes"] >= 80 * MIB, card
        assert [block["size_bytes"] for block in card["blocks"]] == [64 * MIB], card
    """
    managed(program(text), pool=pool)


def test_what_cupys_own_pool_caches_is_not_live(managed):
    text = """
        data = cupy.ndarray(8 * MIB)
        cupy.ndarray(16 * MIB)
        card = check_sums()
        assert (card["live_bytes"], library("CuPy")["cached_bytes"]) == (8 * MIB, 16 * MIB), card
        kept_by("global", "global `data`", "Delete `data`")
    """
    managed(program(text), pool="none")


def test_what_pytorch_caches_is_not_live(managed, native_torch):
    text = """
        import torch
        data = torch.Tensor(8 * MIB)
        torch.Tensor(16 * MIB)
        check_sums()
        figures = library("PyTorch")
        assert (figures["live_bytes"], figures["cached_bytes"]) == (8 * MIB, 16 * MIB), figures
    """
    managed(program(text), native_torch)


@pytest.mark.parametrize("version", ["14.2.0", "99.0"], ids=["adapted", "only counted"])
def test_the_command_gets_the_holders_from_python(python, managed, version):
    text = """
        import subprocess
        def main():
            data = cupy.ndarray(8 * MIB)
            command = [os.environ["COMMAND"], "why", str(os.getpid()), "--json"]
            subprocess.run(command, check=True)
        main()
    """
    env = {"COMMAND": python.command, "STANDIN_VERSION": version}
    outcome = managed(program(text), env)
    (line,) = json.loads(outcome.stdout.removesuffix("ok\n"))["cards"][0]["sites"]
    assert line["kept_by"][0]["text"].startswith("local `data` in main()")


@pytest.mark.skipif(not find_spec("ipykernel"), reason="needs ipykernel")
@pytest.mark.parametrize(
    ("start", "first_cell"), [("under_run", ""), ("plain", "%load_ext ebbtide")]
)
def test_a_notebook(python, tmp_path, start, first_cell):
    text = f"""
        import re
        from gpu.frameworks.scenarios.kernel import Kernel
        kernel = Kernel()
        def show(cell): return kernel.show(cell, timeout_s=40)
        def why(): return show("ebbtide.why()")["data"]["text/plain"]

        show({first_cell!r})
        number = show("import cupy, ebbtide; data = cupy.ndarray(8 << 20); data")["number"]
        assert f"global `data` and output history `Out[{{number}}]`" in why()
        table = show("del data; ebbtide.why()")
        assert f">output history <code>Out[{{number}}]</code> <i>(" in table["data"]["text/html"]
        assert table["stdout"] == ""
        remedy = kernel.run("from accounts import holders", "holders()[0]['remedy']")
        assert remedy == f"Run `%xdel _{{number}}`"
        show(remedy.split("`")[1])
        assert "kept by" not in why()

        for _ in range(5):
            show("cupy.ndarray(180 << 20)")
        report = show("cupy.ndarray(900 << 20)")["stderr"]
        commands = re.findall("[Rr]un `(%.*?)`", report.partition("reclaimed.")[2])
        assert len(commands) == 4 and not any(show(each)["error"] for each in commands), report
        assert not show("cupy.ndarray(900 << 20).size")["error"]

        show("def step():\\n    batch = cupy.ndarray(600 << 20)\\n    cupy.ndarray(600 << 20)")
        failed = show("step()")
        assert failed["error"] == "OutOfMemoryError"
        assert failed["stderr"].count("ebbtide: out of memory on GPU 0") == 1
        assert "]:2  kept by local `batch` in step() at In[" in failed["stderr"]
        assert "OutOfMemoryError saved in `sys.last_value`, through `batch`" in why()
        assert "`ebbtide.recover()` frees them" in failed["stderr"]
        assert "Run `ebbtide.recover()` first" in show("step()")["stderr"]
        assert show("step()")["error"] and show("ebbtide.recover()")["stderr"] == ""
        assert "kept by" not in why()
        show("step()")
        assert show("ebbtide.recover()")["data"]["text/plain"].startswith("Freed 600.0 MiB")
        assert "kept by" not in why()
    """
    env = {"PYTHONPATH": f"{STANDINS}:{TESTS}", "IPYTHONDIR": tmp_path / "ipython"}
    getattr(python, start)(text, env)
