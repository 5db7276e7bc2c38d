"""The PEP 517 backend: maturin's wheel, with the command, the libraries and the headers added.

`--config-settings profile=dev` chooses a cargo profile other than `release`.
`--config-settings glibc=2.28` tags the wheel as manylinux, and fails if a binary needs a later
glibc. It does not choose the linker: scripts/release does.
"""

import base64
import hashlib
import json
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import maturin
from portability import check_wheel

build_sdist = maturin.build_sdist

LIBRARIES = ["libebbtide.so", "libebbtide_sim.so"]
# With include/ and the libraries, these make the package's folder an installation prefix.
TEMPLATES = Path(__file__).with_name("prefix")


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    if not shutil.which("cargo"):
        raise SystemExit("building ebbtide needs Rust: there is no cargo on PATH")
    settings = config_settings or {}
    options = ["--locked", "--profile", settings.get("profile", "release")]
    built, version = _build_with_cargo(options)
    if glibc := settings.get("glibc"):
        options += ["--compatibility", f"manylinux_{glibc.replace('.', '_')}"]
        options += ["--auditwheel", "check"]
    with tempfile.TemporaryDirectory() as scratch:
        name = maturin.build_wheel(scratch, {"build-args": options})
        stem = "-".join(name.split("-")[:2])
        files = {f"ebbtide/lib/{it}": (built[it].read_bytes(), 0o755) for it in LIBRARIES}
        # By this the command tells its own package from another version's.
        files["ebbtide/lib/VERSION"] = (f"{version}\n".encode(), 0o644)
        files[f"{stem}.data/scripts/ebbtide"] = (built["ebbtide"].read_bytes(), 0o755)
        files |= {f"ebbtide/{path}": (text, 0o644) for path, text in _for_compilers(version)}
        whole = Path(scratch, "whole.whl")
        _extend(Path(scratch, name), whole, files)
        if glibc:
            # maturin audits only the extension, and only its symbols' versions.
            check_wheel(whole, glibc)
        shutil.move(whole, Path(wheel_directory, name))
    return name


def _for_compilers(version):
    """Yields the path in the package, and the content, of each file for C and Fortran builds."""
    for path in sorted(Path("include").iterdir()):
        yield path, path.read_bytes()
    for path in sorted(TEMPLATES.rglob("*.in")):
        text = path.read_text().replace("@VERSION@", version)
        yield path.relative_to(TEMPLATES).with_suffix(""), text.encode()


def _build_with_cargo(options):
    """Returns the paths of cargo's products by file name, and their version."""
    command = ["cargo", "build", "--workspace", "--exclude", "ebbtide-python", *options]
    output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"])
    messages = [json.loads(line) for line in output.splitlines()]
    built = {Path(path).name: Path(path) for it in messages for path in it.get("filenames", [])}
    package_id = subprocess.check_output(["cargo", "pkgid", "ebbtide-cli"], text=True)
    return built, package_id.strip().rpartition("@")[2]


def _extend(source, target, files):
    """Copies a wheel, adding `files`, which maps each path to its content and mode."""
    with ZipFile(source) as old, ZipFile(target, "w") as new:
        record = next(it for it in old.infolist() if it.filename.endswith(".dist-info/RECORD"))
        lines = old.read(record).decode().splitlines()
        for path, (content, mode) in files.items():
            entry = ZipInfo(path, record.date_time)
            entry.external_attr = (stat.S_IFREG | mode) << 16
            new.writestr(entry, content, ZIP_DEFLATED)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            lines.append(f"{path},sha256={digest.decode()},{len(content)}")
        for entry in old.infolist():
            new.writestr(entry, "\n".join(lines) + "\n" if entry is record else old.read(entry))
