"""Looks at objects without running any of their code.

`isinstance`, `getattr`, `==`, `hash` and `repr` can all be overridden, on classes too. So types are
told apart by identity, and attributes are read through the interpreter's own descriptors.
"""

import os
import sys
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_OF_TYPES = vars(type)
_COLLECTED = 1 << 14
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGES = ("ebbtide", "cupy", "cupyx", "numba", "jax", "jaxlib", "torch")
# Their frames lie under every cell, and lead to the output history, wherever they are installed.
_SHELLS = ("IPython", "ipykernel", "traitlets")


def derives(kind: type, base: Any) -> bool:
    """`base` may be None, for a class of a framework that is not imported."""
    return base is not None and type.__subclasscheck__(base, kind)


def is_a(value: object, *bases: Any) -> bool:
    return any(derives(type(value), base) for base in bases)


def can_refer(kind: type) -> bool:
    """Whether the collector can list what its instances refer to."""
    return bool(_OF_TYPES["__flags__"].__get__(kind) & _COLLECTED)


def type_name(kind: type) -> str:
    return text_of(_OF_TYPES["__name__"].__get__(kind))


def module_name(kind: type) -> str:
    try:
        return text_of(_OF_TYPES["__module__"].__get__(kind))
    except AttributeError:
        return ""


def bases(kind: type) -> tuple[type, ...]:
    """It and all that it derives from."""
    order: tuple[type, ...] = _OF_TYPES["__mro__"].__get__(kind)
    return order


def class_dicts(kind: type) -> list[Any]:
    return [_OF_TYPES["__dict__"].__get__(each) for each in bases(kind)]


def class_attribute(kind: type, name: str) -> Any:
    """As it is stored: a property is not called."""
    return next((names[name] for names in class_dicts(kind) if name in names), None)


def instance_dict(value: object) -> dict[Any, Any]:
    for names in class_dicts(type(value)):
        descriptor = names.get("__dict__")
        if is_a(descriptor, GetSetDescriptorType, MemberDescriptorType):
            found = descriptor.__get__(value)
            return found if type(found) is dict else {}
    return {}


def values_of(container: Any) -> list[Any]:
    """Those of a dict or a list. Anything else has none."""
    if is_a(container, dict):
        return list(dict.values(container))
    return list.copy(container) if is_a(container, list) else []


def exception_field(error: BaseException, name: str) -> Any:
    return vars(BaseException)[name].__get__(error)


def imported(module: str, name: str) -> Any:
    """A name in a module, or None. It imports nothing, and wakes no lazy module."""
    return instance_dict(sys.modules.get(module)).get(name)


def text_of(value: object) -> str:
    """A string as valid Unicode. Anything else gives none."""
    if not is_a(value, str):
        return ""
    return str.encode(value, errors="backslashreplace").decode()  # type: ignore[arg-type]


def package_of(namespace: dict[str, Any]) -> str:
    return text_of(dict.get(namespace, "__name__")).partition(".")[0]


def is_a_shells(namespace: dict[str, Any]) -> bool:
    return package_of(namespace) in _SHELLS


def is_the_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the program's own code, and not of an installed library."""
    package, file = package_of(namespace), text_of(dict.get(namespace, "__file__"))
    if package == "__main__":
        return True
    if package in _PACKAGES or package in _SHELLS or package in sys.stdlib_module_names:
        return False
    if not file:
        return dict.get(namespace, "__spec__") is None
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (installed or file.startswith(_STANDARD_LIBRARY))
