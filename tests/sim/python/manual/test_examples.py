"""Runs the manual's examples with the installed wheel, each by itself in an empty folder.

Every fenced block is a test, with no mark needed in the page. Its language picks the runner in
RUNNERS, and a language with no runner fails. There are four exceptions:

- A guide is run as a whole, by test_guides.py.
- A block with no language is output or a synopsis. Only its options are checked.
- A block that starts with a file's name is written out for its page's `sh` blocks to build.
- A line of an `sh` block that matches NOT_RUN is left out.

Python that imports a framework needs kernels, and so runs only under the `real_card` marker.
"""

import contextlib
import functools
import json
import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from examples import EXAMPLES, GUIDES, PAGES, examples_of, name_of

from support import BIN, GIB, ROOT
from support.mpi import AS_ROOT, LOOPBACK_ONLY, need_open_mpi
from support.needs import need_tool
from support.nvml import nvml_and_driver
from support.processes import output_of
from support.toolkit import cuda_include
from support.wheel import COMMAND, PACKAGE

# These build, test or measure the project itself. Only the paths that they name are checked.
NOT_RUN = re.compile(
    r"""(\w+=\S+\ )* (
        pip\ install | scripts/ | cargo\ (build|run|test)
        | python3?\ (bench/ | -m\ pytest | -m\ gpu\.stress)
    )""",
    re.VERBOSE,
)
FRAMEWORKS = {"cupy", "cupyx", "jax", "numba", "torch"}
PROGRAM = Path(__file__).with_name("train.py")
# The real launchers need PyTorch or a cluster. These drop their options, and start one task.
DROP_OPTIONS = 'while [ "${1#--}" != "$1" ]; do shift 2; done'
STAND_INS = {
    "srun": f'{DROP_OPTIONS}; exec "$@"',
    "torchrun": f'{DROP_OPTIONS}; exec python "$@"',
    "solver": "exec python train.py",
    "program": "exec python train.py",
}


def imports(example):
    lines = re.findall(r"^import ([^#\n]+)|^from (\S+)", example.text, re.MULTILINE)
    return {re.match(r" *(\w+)", name)[1] for it in lines for name in "".join(it).split(",")}


def succeed(*command, env=None):
    return output_of(command, env, timeout_s=120)


def run_shell(example, env):
    lines = []
    for line in example.text.splitlines():
        if NOT_RUN.match(line):
            for path in re.findall(r"\b(?:bench|scripts|tests)/[\w./-]+", line):
                assert (ROOT / path).exists(), line
        else:
            lines.append(line)
    script = "\n".join(lines)
    if "mpirun" in script:
        need_open_mpi()
    for tool in ("gfortran", "pkg-config"):
        if tool in script:
            need_tool(tool)

    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    shutil.copy(PROGRAM, "train.py")
    for file in examples_of(example.page):
        if file.file_name:
            Path(file.file_name).write_text(file.text)
    Path("target").mkdir()
    Path("target/debug").symlink_to(BIN)

    here = Path.cwd()
    env |= LOOPBACK_ONLY | AS_ROOT | {"OMPI_MCA_rmaps_base_oversubscribe": 1}
    env |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe", "HOST": "localhost"}
    env |= {"HOME": here}
    path = f"PATH={shlex.quote(f'{here}:{COMMAND.parent}')}:$PATH"
    succeed("bash", "-exo", "pipefail", "-c", f"{path}\n{script}", env=env)
    if re.search(r"ebbtide run .*train\.py", script):
        assert Path("managed").exists()


def run_python(example, env):
    with contextlib.ExitStack() as stack:
        arguments = []
        if "distributed" in imports(example):
            from distributed import LocalCluster

            cluster = LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None)
            arguments.append(stack.enter_context(cluster).scheduler_address)
        Path("example.py").write_text(example.text)
        runner = []
        if "pytest" in imports(example):
            runner = ["-m", "pytest", "-p", "pytest_ebbtide", "--strict-markers"]
            env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        succeed(sys.executable, *runner, "example.py", *arguments, env=env)


def run_rust(example, env):
    body = f"fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{example.text}Ok(())\n}}"
    Path("example.rs").write_text(body)
    crate = ["--extern", f"ebbtide={BIN}/libebbtide.rlib", "-L", f"dependency={BIN}/deps"]
    succeed("rustc", "--edition=2024", "-Cstrip=debuginfo", *crate, "example.rs")
    succeed("./example", env=env)


def link_declarations(example, env):
    """C that is no file declares functions of ours, which must exist."""
    names = re.findall(r"^\w.*?\b(ebbtide_\w+)\(", example.text, re.MULTILINE)
    assert names, "start a C program with its file's name, and build it in an `sh` block"
    uses = f"void *used[] = {{{', '.join(names)}}};\nint main(void) {{}}\n"
    Path("example.c").write_text(f"#include <cuda.h>\n#include <stdbool.h>\n{example.text}{uses}")
    libraries = sorted(PACKAGE.glob("lib/*.so"))
    succeed("cc", f"-I{cuda_include()}", "example.c", *libraries)


def run_kernel_command(example, env):
    """The JSON is the `argv` of a Jupyter kernel. With no client, it is asked for its version."""
    argv = json.loads(f"{{{example.text}}}")["argv"]
    words = [word.replace("/path/to/env/bin", str(COMMAND.parent)) for word in argv]
    succeed(*words, "--version", env=env)


def run_container_command(example, env):
    """The command of a Dockerfile or of a Kubernetes container is run here, with no container."""
    [listed] = re.findall(r"^(?:ENTRYPOINT|command:) (.*)", example.text, re.MULTILINE)
    name, *words = json.loads(listed)
    succeed(COMMAND.with_name(name), *words, sys.executable, PROGRAM, env=env)
    assert Path("managed").exists()


RUNNERS = {
    "sh": run_shell,
    "python": run_python,
    "rust": run_rust,
    "c": link_declarations,
    "json": run_kernel_command,
    "dockerfile": run_container_command,
    "yaml": run_container_command,
}


def needs_a_gpu(example):
    return example.language == "python" and bool(imports(example) & FRAMEWORKS)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(it, id=str(it), marks=[pytest.mark.real_card] * needs_a_gpu(it))
        for it in EXAMPLES
        if it.language and not it.file_name and it.page not in GUIDES.values()
    ],
)
def test_the_example_runs(example, programs, request, tmp_path, monkeypatch):
    assert example.language in RUNNERS, f"nothing runs `{example.language}` blocks yet"
    monkeypatch.chdir(tmp_path)
    if needs_a_gpu(example):
        request.getfixturevalue("real")
        if missing := [name for name in imports(example) if not find_spec(name)]:
            pytest.skip(f"needs {missing}")
        env = {}
    else:
        env = nvml_and_driver(programs, "process") | {"EBBTIDE_SIM_CARDS": 32 * GIB}
    RUNNERS[example.language](example, env)


@pytest.mark.parametrize("file", [it for it in EXAMPLES if it.file_name], ids=str)
def test_the_file_is_built_by_a_command_of_its_page(file):
    commands = "".join(it.text for it in examples_of(file.page) if it.language == "sh")
    assert ("cmake" if file.file_name == "CMakeLists.txt" else file.file_name) in commands


@functools.cache
def help_of(subcommand):
    return succeed(COMMAND, subcommand, "--help")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_in_prose_and_synopses_exist_with_their_options(page):
    shown = "".join(it.text for it in examples_of(page) if not it.language)
    commands = re.findall(r"`ebbtide ([a-z]+)([^`]*)`", page.read_text())
    commands += re.findall(r"^ebbtide ([a-z]+)(.*(?:\n +\[.*)*)", shown, re.MULTILINE)
    for subcommand, rest in commands:
        options = re.compile(r"--[a-z][a-z-]*")
        assert set(options.findall(rest)) <= set(options.findall(help_of(subcommand))), rest
