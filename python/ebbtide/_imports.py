"""The import hook that attaches each framework's adapter as the framework is imported.

Every Python under `ebbtide run` executes this file as it starts, outside the package. So at the
top it imports only what is built in, and it loads the package only once a framework is executed:
a mere search for one, which holds the global import lock, loads nothing.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    FindPackage = Callable[[], ModuleSpec | None]

FRAMEWORKS = ("cupy", "numba.cuda", "jax", "torch", "rmm")


def watch(find_package: "FindPackage | None" = None) -> None:
    """Installs the hook, unless it is there. `find_package` decides what `import ebbtide` gets."""
    if not any(type(finder).__module__ == __name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(find_package))


class _Finder:
    def __init__(self, find_package: "FindPackage | None") -> None:
        self._find_package = find_package
        # Other finders, numba-cuda's among them, also ask all the rest.
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name == "ebbtide" and self._find_package:
            return self._find_package()
        if name not in FRAMEWORKS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.origin is not None and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec)
            spec.loader = loader
        return spec


class _Loader:
    """Stands in for a framework's loader, and is gone before the framework's code runs."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            from ebbtide import _session

            _session.before_import()
        except Exception as error:
            _warn(self._spec.name, error)
        else:
            self._loader.exec_module(module)
            _session.after_import(self._spec.name)
            return
        self._loader.exec_module(module)


def _warn(name: str, error: Exception) -> None:
    from contextlib import suppress

    with suppress(Exception):
        sys.stderr.write(f"ebbtide: {name} is only counted: its adapter failed with {error!r}\n")
