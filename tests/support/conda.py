"""Programs from conda-forge, which are kept between runs."""

import fcntl

from support import BIN
from support.needs import need_tool
from support.processes import output_of

FOLDER = (BIN.parent / "conda").resolve()


def environment(package):
    """The prefix in which a package, such as `python=3.10`, is installed."""
    need_tool("micromamba")
    FOLDER.mkdir(exist_ok=True)
    prefix = FOLDER / package.replace("=", "-")
    # Parallel test workers share the folder, and micromamba's cache.
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # This is made last, so an installation that was cut short is tried again.
        if not (done := prefix / "installed").exists():
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            output_of(["micromamba", "create", *options, "-p", prefix, package], timeout_s=600)
            done.touch()
    return prefix
