"""Times programs whose live data does not fit, under `--spill`. Needs the wheel and a GPU."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from frameworks.catalogue import RUN  # noqa: E402
from frameworks.remote import environment  # noqa: E402
from spill.cases import CASES, TIMEOUT_S  # noqa: E402
from spill.timing import HEADER  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(CASES)}")
    if not shutil.which("ebbtide"):
        sys.exit("ebbtide is not on PATH: install the wheel")
    print(HEADER, flush=True)
    failed = []
    # A process for each, since the peak is the process's. `timeout` ends its children too.
    for name in names:
        launcher = ["timeout", str(TIMEOUT_S + 5), "ebbtide", "run", "--spill", "48GiB", "--"]
        command = [*launcher, sys.executable, "-m", "spill.cases", name]
        if subprocess.run(command, env=environment(RUN), check=False).returncode:
            failed.append(name)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
