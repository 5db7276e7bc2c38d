"""Measures `ebbtide report --html` on made-up recordings of up to a day. It needs no GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
WRITER = ["cargo", "run", "-q", "--release", "-p", "ebbtide-ledger", "--example", "synthetic", "--"]
MIB = 1 << 20
EVENTS = 10_000_000
DAY_EVENTS = 2_500_000_000
SHAPES = {
    "training": "a training loop with a leak",
    "live": "nothing is ever freed",
    "sites": "100,000 sites",
    "marks": "100,000 sites and 100,000 marks",
    "day": "a day of training with a leak, thinned",
}


@dataclass
class Cost:
    file_bytes: int
    wall_s: float
    cpu_s: float
    memory_bytes: int
    page_bytes: int
    finds_growth: bool

    def is_in_bounds(self, shape: str) -> bool:
        return (
            self.wall_s < (60 if shape == "day" else 10)
            and self.file_bytes < 2048 * MIB
            and self.memory_bytes < 1024 * MIB
            and self.page_bytes < 10 * MIB
            and (self.finds_growth or shape not in ("training", "day"))
        )


def measure(ebbtide: Path, shape: str, events: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        recording, page = Path(folder, "recording"), Path(folder, "page.html")
        with recording.open("wb") as out:
            subprocess.run([*WRITER, shape, str(events)], cwd=REPOSITORY, stdout=out, check=True)
        start = time.perf_counter()
        command: list[str | Path] = [ebbtide, "report", recording, "--html", page]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        wall_s = time.perf_counter() - start
        if child.returncode:
            sys.exit(f"the report of {shape} failed")
        return Cost(
            file_bytes=recording.stat().st_size,
            wall_s=wall_s,
            cpu_s=usage.ru_utime + usage.ru_stime,
            memory_bytes=usage.ru_maxrss << 10,
            page_bytes=page.stat().st_size,
            finds_growth='"kind":"growth"' in page.read_text(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, metavar="DIR", help="holds ebbtide")
    ebbtide = parser.parse_args().bin / "ebbtide"
    if not ebbtide.is_file():
        parser.error(f"{ebbtide} is missing: run `cargo build --release -p ebbtide-cli`")
    print("| Recording | Events | File | Time | CPU time | Memory | Page | In bounds |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    for shape, description in SHAPES.items():
        for events in [DAY_EVENTS] if shape == "day" else [EVENTS // 10, EVENTS]:
            cost = measure(ebbtide, shape, events)
            verdict = "yes" if cost.is_in_bounds(shape) else "NO"
            print(
                f"| {description} | {events:,} | {cost.file_bytes / MIB:.0f} MiB",
                f"{cost.wall_s:.2f} s | {cost.cpu_s:.2f} s | {cost.memory_bytes / MIB:.0f} MiB",
                f"{cost.page_bytes / MIB:.1f} MiB | {verdict} |",
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main()
