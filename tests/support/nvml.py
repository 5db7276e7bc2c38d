"""What NVML, if any, a program on the simulated card finds."""

from support.cards import library_path


def _folder(programs, sees):
    folder = programs.folder / ("no_nvml" if sees == "absent" else "nvml")
    folder.mkdir(exist_ok=True)
    if sees == "absent":
        # An empty file hides the real library on a machine that has one.
        (folder / "libnvidia-ml.so.1").touch()
    else:
        programs.build("nvml", "-shared", "-fPIC", name="nvml/libnvidia-ml.so.1")
    return folder


def nvml(programs, sees):
    """The variables for one of the kinds in tests/programs/nvml.c, or for `absent`."""
    return library_path(_folder(programs, sees)) | {"NVML_SEES": sees}


def nvml_and_driver(programs, sees):
    """The same, with the simulated driver installed as a real one would be."""
    folders = _folder(programs, sees), programs.simulated_driver.parent
    return library_path(*folders) | {"NVML_SEES": sees}
