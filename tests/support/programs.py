"""Compiles the C programs of tests/programs, each when it is first needed."""

import fcntl

from support import BIN, ROOT, SIMULATOR
from support.processes import output_of
from support.toolkit import cuda_include

SOURCES = ROOT / "tests/programs"
LINK_EBBTIDE = ("-DLINKED", f"-L{BIN}", "-lebbtide", f"-Wl,-rpath,{BIN}")
# The ways of asking for memory in requests.h.
REQUEST_KINDS = ["ordered", "plain", "pitched", "page", "own_pool"]


class Programs:
    def __init__(self, folder):
        self.folder = folder
        self.simulated_driver = folder / "driver/libcuda.so.1"
        self.simulated_driver.parent.mkdir(exist_ok=True)
        self._once(self.simulated_driver, lambda: self.simulated_driver.symlink_to(SIMULATOR))

    def _once(self, output, make):
        # Parallel test workers share the folder.
        with open(self.folder / f"{output.name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not output.exists():
                make()
        return output

    def compile(self, name, command):
        """Runs a compiler, unless it has made `name` already."""
        output = self.folder / name
        return self._once(output, lambda: output_of([*command, "-o", output], timeout_s=180))

    def build(self, source, *flags, name=None, language="c"):
        """A program that calls the driver by name needs libcuda.so.1, whichever one it then finds.

        The simulated one stands in at link time, so no driver has to be installed.
        """
        compiler = ["cc", "-std=gnu11", "-D_GNU_SOURCE"] if language == "c" else ["c++"]
        return self.compile(
            name or source,
            [
                *compiler,
                *("-O1", "-g", "-Wall", "-Werror", "-pthread", "-Wl,--as-needed"),
                *(f"-I{ROOT / 'include'}", f"-I{cuda_include()}"),
                *("-x", language, SOURCES / f"{source}.c", "-x", "none", *flags),
                *(f"-L{self.simulated_driver.parent}", "-l:libcuda.so.1", "-ldl"),
            ],
        )

    def torch_allocator(self, name="libc10_cuda.so"):
        """The stand-in for PyTorch's allocator. ebbtide knows its cache by the default name."""
        shared = ("-shared", "-fPIC", "-O0")
        profiler = self.build("c10", *shared, "-DPROFILER", name="libc10.so")
        return self.build("c10", *shared, profiler, name=name)
