"""Compiles the harness: the sections once, and one executable for each back end."""

import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .allocators import BACKENDS, REPOSITORY, UnavailableError, toolkit, version

HARNESS = REPOSITORY / "bench/harness"
COMPILER = os.environ.get("CXX", "g++")
OPTIONS = ["-std=c++20", "-O3", "-DNDEBUG", "-Wall", "-Wextra", "-pthread", f"-iquote{HARNESS}"]
TIMEOUT_S = 300


def _run_compiler(arguments: list[str]) -> None:
    try:
        done = subprocess.run(
            [COMPILER, *arguments], capture_output=True, text=True, timeout=TIMEOUT_S, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"{COMPILER}: {error}") from error
    if done.returncode != 0:
        lines = done.stderr.splitlines()
        causes = re.findall(r"(?:error:|undefined reference|cannot find).{,200}", done.stderr)
        raise UnavailableError("failed to build: " + "; ".join((causes or lines)[:3]))


def _compile(source: Path, flags: list[str], cache: Path) -> Path:
    arguments = [*OPTIONS, *flags, f"-idirafter{toolkit() / 'include'}", "-c", str(source)]
    packages = version("torch"), version("librmm-cu13", "librmm-cu12")
    digest = hashlib.sha256(repr((COMPILER, arguments, toolkit().resolve(), packages)).encode())
    for path in (source, *sorted(HARNESS.rglob("*.hpp"))):
        digest.update(path.read_bytes())
    digest.update((REPOSITORY / "include/ebbtide.h").read_bytes())
    output = cache / f"{source.stem}-{digest.hexdigest()[:16]}.o"
    if not output.exists():
        # An interrupted compiler must not leave something that looks finished.
        partial = output.with_suffix(".partial")
        _run_compiler([*arguments, "-o", str(partial)])
        partial.rename(output)
    return output


def build(backends: set[str], bin_dir: Path, cache: Path) -> dict[str, Path | UnavailableError]:
    """Each back end's executable, or the reason why there is none."""
    sources = [*sorted(HARNESS.glob("*.cpp")), *sorted(HARNESS.glob("sections/*.cpp"))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # Queued first, so that a back end waiting for them never starves them of workers.
        common = [pool.submit(_compile, source, [], cache) for source in sources]

        def link(backend: str) -> Path | UnavailableError:
            try:
                flags = BACKENDS[backend](bin_dir)
                objects = [_compile(HARNESS / f"backends/{backend}.cpp", flags.compile, cache)]
                objects += [future.result() for future in common]
                output = cache / f"harness-{backend}"
                inputs = [*map(str, objects), *flags.link]
                _run_compiler([*inputs, "-pthread", "-ldl", "-o", str(output)])
            except UnavailableError as error:
                return error
            return output

        return dict(zip(sorted(backends), pool.map(link, sorted(backends)), strict=True))
