"""Whether a wheel's binaries would load on a system with an older glibc."""

import re
import subprocess
import tempfile
from pathlib import Path
from zipfile import ZipFile

# The latest version of libgcc's symbols that manylinux_2_28 allows.
LIBGCC = "7.0.0"


def check_wheel(wheel: Path, glibc: str) -> None:
    """Exits, naming each binary and what it needs, unless all would load with this glibc."""
    faults = []
    with ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        for name in archive.namelist():
            is_binary = archive.read(name).startswith(b"\x7fELF")
            if is_binary and (needs := _newer_needs(archive.extract(name, folder), glibc)):
                faults.append(f"  {name} needs {', '.join(needs)}")
    if faults:
        advice = "Build it with scripts/release, and make any newer call through `libc::syscall`."
        raise SystemExit(
            "\n".join([f"the wheel would not load with glibc {glibc}:", *faults, advice])
        )


def _newer_needs(binary: str, glibc: str) -> list[str]:
    latest = {"GLIBC": glibc, "GCC": LIBGCC}

    def is_old_enough(need: str) -> bool:
        # A name with no number, such as GLIBC_ABI_DT_RELR, is a feature of a recent loader.
        parts = re.fullmatch(r"(GLIBC|GCC)_([\d.]+)", need)
        return parts is not None and _numbers(parts[2]) <= _numbers(latest[parts[1]])

    versions = re.findall(r"Name: (\S+) .*Version:", _readelf("--version-info", binary))
    # Linking a library does not fail for a function that the chosen glibc lacks. The symbol is left
    # with no version, as otherwise only the interpreter's are.
    unbound = re.findall(r" GLOBAL .* UND (?!_?Py)(\w+)$", _readelf("--dyn-syms", binary), re.M)
    return sorted({need for need in versions if not is_old_enough(need)} | set(unbound))


def _readelf(option: str, binary: str) -> str:
    # Its headings are translated in other locales.
    command = ["env", "LC_ALL=C", "readelf", "--wide", option, binary]
    return subprocess.check_output(command, text=True)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
