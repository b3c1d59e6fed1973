"""A digest of what a function does, equal from one process to the next and new after an edit.

It covers the function's code, its defaults, and the functions and plain values that it names. It
leaves out comments and line numbers, the contents of arrays, installed libraries (their versions
are recorded instead), and state that the function itself writes, such as a counter or a cache.
"""

import dis
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

import workbench
from workbench.experiment.cases import stable_text

_PACKAGE = str(Path(workbench.__file__).parent)
_OWN_FOLDERS = tuple(
    f"{Path(_PACKAGE, part).resolve()}{os.sep}" for part in ("", "kernels", "reference")
)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen")
# How functools, Numba, Triton and torch.compile hold the function that they wrap, and its options.
_WRAPPED = ("py_func", "fn", "func", "__wrapped__", "_orig_mod")
_WRAPPER_OPTIONS = ("args", "keywords", "targetoptions", "configs")
_MUTATORS = frozenset(
    ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear")
)
_DEEPEST = 40


def digest(value: object) -> str:
    hasher = hashlib.sha256()
    for token in _Walk().tokens(value, 0):
        hasher.update(f"{token}\0".encode(errors="backslashreplace"))
    return hasher.hexdigest()[:16]


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, object] = {}

    def tokens(self, value: object, depth: int) -> Iterator[object]:
        if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
            yield repr(value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield value.dtype, tuple(value.shape)
        elif isinstance(value, set | frozenset):
            yield sorted(map(stable_text, value))
        elif depth < _DEEPEST and (isinstance(value, tuple) or id(value) not in self._seen):
            self._seen[id(value)] = value
            yield type(value).__name__
            for part in _parts(value):
                yield from self.tokens(part, depth + 1)


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list):
        yield from value
    elif isinstance(value, Mapping):
        yield from value.items() if value is not os.environ else ()
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts, value.co_varnames)
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, ModuleType):
        yield _own_sources() if _is_own(_file_of(value)) else value.__name__
    elif isinstance(value, type):
        yield from (value.__qualname__, *_methods(value), _class_settings(value))
    elif wrapped := [getattr(value, name) for name in _WRAPPED if _holds_function(value, name)]:
        yield wrapped[0]
        yield from (getattr(value, name, None) for name in _WRAPPER_OPTIONS)
    elif is_users(sys.modules.get(type(value).__module__)):
        methods = _methods(type(value))
        written = {n for m in methods if m.__name__ != "__init__" for n in _written(m.__code__)}
        yield type(value)
        yield {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in written}
    else:
        yield stable_text(value)


def _function_parts(function: FunctionType) -> Iterator[object]:
    code = function.__code__
    if code.co_filename.startswith(_LIBRARY_FOLDERS) and not _is_own(code.co_filename):
        yield from (function.__module__, function.__qualname__)
        yield getattr(function, "__wrapped__", None)
        return
    yield from (code, function.__defaults__, function.__kwdefaults__)
    named = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            named[name] = cell.cell_contents
        except ValueError:
            continue
    instructions = [each for inner in _codes(code) for each in dis.get_instructions(inner)]
    if _is_own(code.co_filename):
        yield _own_sources()
    else:
        loaded = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
        named |= {n: function.__globals__[n] for n in loaded if n in function.__globals__}
        imported = (each.argval for each in instructions if each.opname == "IMPORT_NAME")
        yield from (_users_sources(name.partition(".")[0]) for name in imported if name)
    written = _written(code)
    values = [v for name, v in named.items() if name not in written or isinstance(v, ModuleType)]
    attributes = [name for inner in _codes(code) for name in inner.co_names if name not in written]
    for value in values:  # Grows on the way, to follow `package.module.kernel`.
        yield value
        if isinstance(value, ModuleType) and is_users(value):
            found = [vars(value)[name] for name in attributes if name in vars(value)]
            values += [x for x in found if not any(x is known for known in values)]


def _written(code: CodeType) -> set[str]:
    """The names that `code` rebinds, and those at the root of what it stores into or grows."""
    names = set()
    for inner in _codes(code):
        instructions = list(dis.get_instructions(inner))
        starts = {
            _start(each)
            for each in instructions
            if each.opname in ("STORE_SUBSCR", "STORE_ATTR")
            or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _MUTATORS)
        }
        for each in instructions:
            rebinds = each.opname in ("STORE_GLOBAL", "STORE_ATTR") or (
                each.opname == "STORE_DEREF" and each.argval in code.co_freevars
            )
            loads = each.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
            if rebinds or (loads and _start(each) in starts - {None}):
                names.add(each.argval)
    return names


def _start(each: dis.Instruction) -> tuple[int | None, int] | None:
    place = each.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _members(kind: type) -> list[tuple[str, object]]:
    bases = [base for base in kind.__mro__ if is_users(sys.modules.get(base.__module__))]
    return [member for base in bases for member in vars(base).items()]


def _methods(kind: type) -> list[FunctionType]:
    members = (
        m.fget if isinstance(m, property) else getattr(m, "__func__", m) for _, m in _members(kind)
    )
    return [member for member in members if isinstance(member, FunctionType)]


def _class_settings(kind: type) -> list[tuple[str, object]]:
    """The plain values in a class's body, such as `BLOCK = 64`."""
    written = {name for method in _methods(kind) for name in _written(method.__code__)}
    plain = (int, float, str, tuple, list, dict, torch.dtype)
    return [
        (name, value)
        for name, value in _members(kind)
        if isinstance(value, plain) and not name.startswith("_") and name not in written
    ]


def _holds_function(value: object, name: str) -> bool:
    return name in dir(value) and callable(getattr(value, name, None))


def is_users(module: ModuleType | None) -> bool:
    """Whether a module is the user's own work: not installed, not built in, and not ours."""
    if module is not None and module.__name__ == "__main__":
        return True
    return _is_users_file(_file_of(module))


def _is_users_file(file: str) -> bool:
    return bool(file) and not file.startswith(_LIBRARY_FOLDERS) and not _is_own(file)


def _file_of(module: ModuleType | None) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def _is_own(file: str) -> bool:
    return file.startswith((f"{_PACKAGE}{os.sep}", *_OWN_FOLDERS))


@functools.cache
def _own_sources() -> str:
    """Our operations choose kernels at run time, so any edit to the package counts."""
    return _folder_sources(_PACKAGE)


def _users_sources(name: str) -> bytes | str | None:
    """A module that a function imports when it runs is not loaded yet, so its text stands in."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None or not (file := spec.origin or "").endswith(".py") or not _is_users_file(file):
        return None
    if spec.submodule_search_locations:
        return _folder_sources(str(Path(file).parent))
    return Path(file).read_bytes()


def _folder_sources(root: str) -> str:
    hasher = hashlib.sha256()
    for folder, _, files in sorted(os.walk(root, followlinks=True)):
        for name in sorted(name for name in files if name.endswith(".py")):
            hasher.update(Path(folder, name).read_bytes())
    return hasher.hexdigest()
