"""Follows each guide from top to bottom, and checks that it does what the guide says.

On the simulated card PyTorch is real, but its kernels do nothing, and it has no cuBLAS.
"""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from examples import GUIDES, examples_of

from support import GIB, MIB, ROOT, pytorch
from support.cards import library_path
from support.processes import run
from support.wheel import PACKAGE, launcher

HERE = Path(__file__).parent
TIMEOUT_S = 180
# Gives a square `Linear` the same tensors without cuBLAS.
WITHOUT_CUBLAS = """
import sys
if sys.orig_argv[-1] == "train.py":
    import torch
    torch.nn.functional.linear = lambda inputs, weight, bias: torch.addcmul(bias, inputs, weight[0])
"""


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.real_card)])
def env(request, programs, tmp_path, monkeypatch):
    """The variables of a reader who has ebbtide and PyTorch, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    if request.param == "real":
        request.getfixturevalue("real")
        return {}
    release = pytorch.prepare(pytorch.chosen_releases()[-1], programs)
    Path("libcuda.so.1").symlink_to(PACKAGE / "lib/libebbtide_sim.so")
    Path("cards").touch()
    # In a folder of this name, its lines do not pass for the reader's.
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "sitecustomize.py").write_text(WITHOUT_CUBLAS)
    return library_path(release.libraries, tmp_path) | {
        "PYTHONPATH": f"{release.site}:{installed}",
        "NVML_SEES": "process",
        "EBBTIDE_SIM_CARDS": 16 * GIB,
        "EBBTIDE_SIM_STATE": tmp_path / "cards",
    }


def follow_in_a_shell(page, env, after_starting=""):
    """Runs all its commands in one shell. `after_starting` waits for a background job."""
    path = shlex.quote(f"{Path.cwd()}:{Path(launcher()[0]).parent}")
    script = [f"PATH={path}:$PATH", "trap 'kill -KILL $(jobs -p) 2>/dev/null || true' EXIT"]
    Path("python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    Path("python").chmod(0o755)
    for example in examples_of(page):
        if example.file_name:
            Path(example.file_name).write_text(example.text)
        elif example.language:
            assert example.language == "sh", example
            script += [example.text, after_starting * (" &\n" in example.text)]
    outcome = run(["bash", "-eo", "pipefail", "-c", "\n".join(script)], env, TIMEOUT_S)
    print(outcome.stdout, outcome.stderr)
    assert outcome.status == 0
    return outcome


def test_a_notebook_goes_on_after_running_out(env):
    cells = [it.text for it in examples_of(GUIDES["notebook"]) if it.language == "python"]
    cells.append("print(ebbtide.stats().held_bytes)")
    command = [sys.executable, HERE / "run_cells.py", ROOT / "tests", *cells]
    outcome = run(command, env, TIMEOUT_S)
    print(outcome.stderr)
    assert outcome.status == 0
    shown = json.loads(outcome.stdout)

    assert [it["error"] for it in shown] == [None, "OutOfMemoryError", None, None, None, None]
    _, failed, asked, recovered, _, measured = shown
    assert "ebbtide: out of memory" in failed["stderr"]
    account = asked["data"]["text/plain"]
    assert re.search(r"2\.0 GiB +live +PyTorch +In\[2\]:2 .*OutOfMemoryError.*`inputs`", account)
    assert re.search(r"256\.0 MiB +live +PyTorch +In\[2\]:3 .*global `features`", account)
    assert "Freed 2.0 GiB" in recovered["stdout"]
    assert int(measured["stdout"]) < 64 * MIB


def test_a_training_job_has_its_leak_found_and_then_fits(env):
    outcome = follow_in_a_shell(GUIDES["training"], env)

    assert re.search(r"PyTorch at train\.py:8\b.* grows", outcome.stdout)
    assert Path("run.html").exists()
    assert "spilled to the host" in outcome.stderr


def test_a_server_is_seen_trimmed_and_paused(env):
    # `answer` is set once the first request has been served.
    served = (
        "until ebbtide why $server --json 2>/dev/null | grep 'global `answer`' >/dev/null; do\n"
        "kill -0 $server; sleep 0.5; done"
    )
    outcome = follow_in_a_shell(GUIDES["serving"], env, after_starting=served)

    assert re.search(r"running +\S*python\S* serve\.py", outcome.stdout)
    assert re.search(r"1\.0 GiB +live +PyTorch +serve\.py:4 .*global `weights`", outcome.stdout)
    assert re.search(r'ebbtide_process_held_bytes\{.*library="PyTorch"', outcome.stdout)
    assert re.search(r"gave back (1\.\d GiB|\d{3,}\.\d MiB)", outcome.stdout)
    assert re.search(r"Paused \d+.*\nResumed \d+", outcome.stdout)
