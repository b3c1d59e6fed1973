"""A hash of code as it stands in memory, which its files may no longer match."""

import hashlib
import marshal
import sys
from dataclasses import fields, is_dataclass
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

PACKAGE = __name__.partition(".")[0] + "."
_MARSHAL_VERSION = 2  # Later ones depend on reference counts.


def digest(*values: object) -> str:
    """Covers `values`, and all of every module of ours that they reach, however indirectly."""
    walk = _Walk()
    parts = [walk.describe(values)]
    for name in walk.modules:  # The list grows on the way.
        parts.append(walk.describe(_without_dunders(vars(sys.modules[name]))))
    return hashlib.sha256(marshal.dumps(parts, _MARSHAL_VERSION)).hexdigest()[:16]


class _Walk:
    """Turns objects into what `marshal` can write, and notes the modules that they come from."""

    def __init__(self) -> None:
        self.modules: list[str] = []
        self._seen: set[object] = set()

    def describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes):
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
        text = repr(value)
        return self.describe(type(value)), None if " at 0x" in text else text

    def _definition(self, value: Any) -> Any:
        name = value.__module__, value.__qualname__
        if value in self._seen or not self._is_ours(value.__module__):
            return name
        self._seen.add(value)
        if isinstance(value, type):
            return name, self.describe([value.__bases__, _without_dunders(vars(value))])
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        captured = value.__defaults__, value.__kwdefaults__, cells
        return name, value.__code__, self.describe(captured) if any(captured) else None

    def _is_ours(self, module: str | None) -> bool:
        if not module or not module.startswith(PACKAGE):
            return False
        if module not in self.modules:
            self.modules.append(module)
        return True


def _without_dunders(namespace: Any) -> dict[str, object]:
    """Python adds some as it goes, such as `__warningregistry__`. Methods stay."""
    return {
        name: value
        for name, value in namespace.items()
        if not name.startswith("__") or isinstance(value, FunctionType)
    }
