"""What NVML, if any, a program on the simulated card finds."""

from support.cards import library_path


def nvml(programs, sees):
    """The variables for one of the kinds in tests/programs/nvml.c, or for `absent`."""
    folder = programs.folder / ("no_nvml" if sees == "absent" else "nvml")
    folder.mkdir(exist_ok=True)
    if sees == "absent":
        # An empty file hides the real library on a machine that has one.
        (folder / "libnvidia-ml.so.1").touch()
    else:
        programs.build("nvml", "-shared", "-fPIC", name="nvml/libnvidia-ml.so.1")
    return library_path(folder) | {"NVML_SEES": sees}
