"""Make digests of the files that code comes from."""

import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType

import workbench

_PACKAGE = Path(workbench.__file__).parent
_OWN_FOLDERS = (
    f"{_PACKAGE}{os.sep}",
    *(f"{Path(_PACKAGE, part).resolve()}{os.sep}" for part in ("", "kernels", "reference")),
)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
    "<frozen",
)
COMPILERS = ("torch", "triton", "numba", "llvmlite", "numpy")
_KNOWN_BY_VERSION = {*COMPILERS, *sys.stdlib_module_names}


def is_users(module: ModuleType | None) -> bool:
    """Whether a module is the user's own work: not installed, not built in, and not ours."""
    return getattr(module, "__name__", "") == "__main__" or is_users_file(file_of(module))


def is_users_file(file: str) -> bool:
    return bool(file) and not file.startswith((*_LIBRARY_FOLDERS, *_OWN_FOLDERS))


def file_of(module: object) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def file_digest(file: str) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    except (OSError, ValueError):
        return "absent"


def users_modules(also: Iterable[str] = ()) -> dict[str, str]:
    """Digest the user's loaded modules, those named in `also`, and all that they import.

    The script is left out, since it also holds the cases, which may change.
    """
    script = sys.modules.get("__main__")
    loaded = {name: x for name, x in list(sys.modules.items()) if x is not script}
    pending = [*also, *(name for name, x in loaded.items() if is_users_file(file_of(x)))]
    digests: dict[str, str] = {}
    for name in pending:  # Grows on the way.
        file = os.path.abspath(x) if (x := file_of(loaded.get(name)) or _find(name)) else ""  # noqa: PTH100
        if name not in digests and is_users_file(file) and Path(file).is_file():
            digests[name] = file_digest(file)
            pending += _imports_of_file(file, name, digests[name])
    return digests


@functools.cache
def package_digest(name: str) -> str:
    """Digest an installed package's files, since a new build need not have a new version."""
    hasher = hashlib.sha256()
    file = "" if name in _KNOWN_BY_VERSION else file_of(sys.modules.get(name))
    if Path(file).name != "__init__.py":
        return file and file_digest(file)
    for folder, _, names in sorted(os.walk(Path(file).parent, followlinks=True)):
        for path in (Path(folder, each) for each in sorted(names)):
            if path.suffix in (".py", ".so"):
                hasher.update(file_digest(str(path)).encode())
    return hasher.hexdigest()


def codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


@functools.lru_cache(maxsize=4096)
def imports(code: CodeType, package: str) -> list[str]:
    """Name the modules that the code's import statements may mean, even if they have not run."""
    names = []
    for inner in codes(code):
        steps = [x for x in dis.get_instructions(inner) if x.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            with suppress(ImportError):
                if step.opname == "IMPORT_NAME":
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    names += [name.partition(".")[0], name]
                    names += [f"{name}.{member}" for member in members.argval or ()]
    return names


@functools.cache
def _imports_of_file(file: str, name: str, _digest: str) -> list[str]:
    package = name if Path(file).stem == "__init__" else name.rpartition(".")[0]
    try:
        found = imports(compile(Path(file).read_bytes(), file, "exec"), package)
    except (SyntaxError, ValueError):  # It is compiled, or in the middle of an edit.
        return []
    return [
        each for each in dict.fromkeys(found) if each.partition(".")[0] not in _KNOWN_BY_VERSION
    ]


def _find(name: str) -> str:
    """Find a module's file without importing the module or its parents."""
    top, *rest = name.split(".")
    with suppress(ImportError, ValueError, KeyError):
        spec = importlib.util.find_spec(top)
        for part in rest:
            folders = list(spec.submodule_search_locations or ()) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
        return spec.origin or "" if spec and spec.has_location else ""
    return ""
