"""A hash of code as it stands in memory, which its files may no longer match.

pytest rewrites each `assert` of a package that has a plugin, as ours does. So the modules that a
kernel reaches have none, or scripts and tests would evict each other's kernels from the cache.
"""

import hashlib
import marshal
import sys
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

PACKAGE = __name__.partition(".")[0] + "."
_SCALARS = (type(None), bool, int, float, str, bytes)
_MARSHAL_VERSION = 2  # Later ones depend on reference counts.


def digest(*values: object) -> str:
    """Covers `values`, and all of every module of ours that they reach, however indirectly."""
    walk = _Walk()
    parts = [walk.describe(values)]
    for name in walk.modules:  # The list grows on the way.
        parts.append(walk.describe(_own_names(vars(sys.modules[name]))))
    return hashlib.sha256(marshal.dumps(parts, _MARSHAL_VERSION)).hexdigest()[:16]


def is_plain_data(value: Any) -> bool:
    """Whether `value` holds only numbers, text and our own records, which a digest sees whole."""
    if type(value) in _SCALARS or value is int or value is float:
        return True
    if type(value) is not tuple and not type(value).__module__.startswith(PACKAGE):
        return False
    if is_dataclass(value):
        return all(is_plain_data(getattr(value, field.name)) for field in fields(value))
    return isinstance(value, tuple) and all(map(is_plain_data, value))


class _Walk:
    """Turns objects into what `marshal` can write, and notes the modules that they come from."""

    def __init__(self) -> None:
        self.modules: list[str] = []
        self._seen: set[object] = set()

    def describe(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, FunctionType | type):
            return self._definition(value)
        if isinstance(value, tuple | list):
            return [self.describe(type(value)), *map(self.describe, value)]
        if isinstance(value, dict):
            return [(self.describe(key), self.describe(each)) for key, each in value.items()]
        if isinstance(value, set | frozenset):
            return [self.describe(each) for each in sorted(value, key=repr)]
        if isinstance(value, ModuleType):
            self._is_ours(value.__name__)
            return value.__name__, str(vars(value).get("__version__"))
        if isinstance(value, np.ndarray):
            return str(value.dtype), value.shape, value.tobytes()
        if is_dataclass(value):
            return self.describe([type(value), *(getattr(value, f.name) for f in fields(value))])
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if hasattr(value, "__wrapped__"):  # by Numba, `cache`, `staticmethod` and the like
            return self.describe(value.__wrapped__)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        text = repr(value)
        if self._is_ours(type(value).__module__) and id(value) not in self._seen:
            self._seen.add(id(value))
            attributes = object.__getstate__(value)
            return self.describe([type(value), attributes, None if " at 0x" in text else text])
        return self.describe(type(value)), None if " at 0x" in text else text

    def _definition(self, value: Any) -> Any:
        name = value.__module__, value.__qualname__
        if value in self._seen or not self._is_ours(value.__module__):
            return name
        self._seen.add(value)
        if isinstance(value, type):
            return name, self.describe([value.__bases__, _own_names(vars(value))])
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        captured = value.__defaults__, value.__kwdefaults__, cells
        return name, value.__code__, self.describe(captured) if any(captured) else None

    def _is_ours(self, module: str | None) -> bool:
        if not module or not module.startswith(PACKAGE):
            return False
        if module not in self.modules:
            self.modules.append(module)
        return True


def _own_names(namespace: Any) -> dict[str, object]:
    """Python adds names such as `__warningregistry__`, and pytest such as `@pytest_ar`."""
    return {
        name: value
        for name, value in namespace.items()
        if not name.startswith(("__", "@")) or isinstance(value, FunctionType)
    }
