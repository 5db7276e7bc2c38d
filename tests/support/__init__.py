"""What the tests share: building small programs, and running them on a card."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = (ROOT / os.environ.get("EBBTIDE_TEST_BIN", "target/debug")).resolve()
EBBTIDE = BIN / "ebbtide"
LIBRARY = BIN / "libebbtide.so"
SIMULATOR = BIN / "libebbtide_sim.so"

MIB = 1 << 20
GIB = 1 << 30
