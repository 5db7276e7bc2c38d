"""Measures ebbtide against PyTorch's allocator, cudaMallocAsync and RMM's pool."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from suite import machine, report, traces
from suite.allocators import ALLOCATORS, REPOSITORY, UnavailableError
from suite.build import build
from suite.harness import Harness
from suite.sections import SECTIONS

CACHE = REPOSITORY / "target/bench"


def subset_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = text.split(",")
        if unknown := [name for name in chosen if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(choices)}")
        return [name for name in choices if name in chosen]

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--bin", type=Path, required=True, metavar="DIR", help="holds ebbtide and libebbtide.so")
    add("--out", type=Path, default=CACHE, metavar="DIR", help="gets results.json and report.md")
    for option, choices in (("--only", list(SECTIONS)), ("--allocators", list(ALLOCATORS))):
        add(option, type=subset_of(choices), default=choices, help=f"some of {','.join(choices)}")
    add("--traces", default=",".join(traces.bundled()), help="names or paths, with commas between")
    add("--pace-peers", action="store_true", help="run the paced section on the peers too")
    return parser.parse_args()


def pack_traces(choice: str) -> dict[str, Path]:
    paths = [traces.bundled().get(name, Path(name)) for name in choice.split(",")]
    return {traces.name_of(path): traces.pack(path, CACHE) for path in paths}


def takes_part(name: str, section: str, pace_peers: bool) -> bool:
    if name == "hooked":
        return section == "replay"
    return section != "paced" or pace_peers or not ALLOCATORS[name].is_peer


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def build_harnesses(names: list[str], bin_dir: Path, results: dict[str, Any]) -> list[Harness]:
    start = time.monotonic()
    executables = build({ALLOCATORS[name].backend for name in names}, bin_dir, CACHE)
    harnesses = []
    for name in names:
        executable = executables[ALLOCATORS[name].backend]
        if isinstance(executable, Path):
            harnesses.append(Harness(ALLOCATORS[name], executable, bin_dir))
        else:
            results["unavailable"][name] = str(executable)
            progress(f"{name}: {executable}")
    results["wall_s"]["build"] = time.monotonic() - start
    return harnesses


def save(results: dict[str, Any], out: Path) -> None:
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (out / "report.md").write_text(report.markdown(results), encoding="utf-8")


def main() -> int:
    arguments = parse_arguments()
    bin_dir = arguments.bin.resolve()
    results: dict[str, Any] = {"unavailable": {}, "sections": {}, "wall_s": {}}
    try:
        for folder in (CACHE, arguments.out):
            folder.mkdir(parents=True, exist_ok=True)
        packed = pack_traces(arguments.traces)
        results["machine"] = machine.describe(bin_dir)
    except (OSError, traces.TraceError, UnavailableError) as error:
        progress(f"bench: {error}")
        return 2

    harnesses = build_harnesses(arguments.allocators, bin_dir, results)
    for section in arguments.only:
        results["sections"][section], times = {}, {}
        for harness in harnesses:
            name, start = harness.allocator.name, time.monotonic()
            if takes_part(name, section, arguments.pace_peers):
                results["sections"][section][name] = SECTIONS[section](harness, packed)
                times[name] = time.monotonic() - start
                results["wall_s"][section] = sum(times.values())
                save(results, arguments.out)
        shares = ", ".join(f"{name} {seconds:.1f}" for name, seconds in times.items())
        progress(f"{section}: {sum(times.values()):.1f} s ({shares})")

    save(results, arguments.out)
    print(report.markdown(results), end="")
    # A missed target or an absent peer is a result. A failure of ebbtide's is not.
    return int(any(not ALLOCATORS[name].is_peer for name, _ in report.failures(results)))


if __name__ == "__main__":
    sys.exit(main())
