"""Keep compiled kernels between processes, in Numba's cache folder.

Numba tells its files apart by a function's name, and watches one source file. So the name is made
to say everything: `{body}_{whose}_{code}_{parameters}`, of which the last three are digests.
"""

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
from numba.core.caching import FunctionCache, NullCache

from ..simd import HOST_FEATURES
from .digest import PACKAGE, digest, is_plain_data
from .entry import compile_entry, entry_for


def load_or_compile(body: Callable[..., None], kinds: tuple[Hashable, ...]) -> Any:
    entry = entry_for(body, kinds)
    # The digest follows only our own modules.
    if not (body.__module__.startswith(PACKAGE) and is_plain_data(kinds)):
        return compile_entry(entry)
    prefixes = _prefixes(body, entry_for)
    entry.__qualname__ = prefixes.this_version + digest(kinds)
    try:
        code = compile_entry(entry, cache=True)
    except Exception:
        # No writable folder, a full disk or a damaged file. A real error is raised again.
        _remove(entry, entry.__qualname__)
        return compile_entry(entry)
    if not code.cache_hits:
        _remove(entry, prefixes.any_version, keep=prefixes.this_version)
    return code


def cached_njit(**options: object) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` for a plain function of the package, which is kept as the kernels are."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _SignatureCache(function, options)
        return dispatcher

    return decorate


class _Prefixes(NamedTuple):
    any_version: str
    this_version: str


def _prefixes(body: Callable[..., Any], also_compiled_in: object) -> _Prefixes:
    # Other CPUs and environments may share the folder, and must not evict each other.
    whose = digest(body.__module__, sys.version, numba.__version__, sorted(HOST_FEATURES))
    any_version = f"{body.__name__}_{whose}_"
    return _Prefixes(any_version, f"{any_version}{digest(body, also_compiled_in)}_")


class _SignatureCache(NullCache):
    """A name for each signature. Under one name, two processes can give two of them one file."""

    def __init__(self, function: Callable[..., Any], options: dict[str, object]) -> None:
        self._function, self._options = function, options

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        named = self._named_for(signature)
        try:
            return FunctionCache(named).load_overload(signature, target_context)
        except Exception:  # No writable folder, or a damaged file.
            _remove(named, named.__qualname__)
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        named = self._named_for(signature)
        _remove(named, self._names.any_version, keep=self._names.this_version)
        with suppress(OSError, RuntimeError):
            FunctionCache(named).save_overload(signature, compiled)

    @cached_property
    def _names(self) -> _Prefixes:
        """Not at decoration, when the rest of the function's module is yet to be defined."""
        return _prefixes(self._function, self._options)

    def _named_for(self, signature: Any) -> FunctionType:
        named = FunctionType(self._function.__code__, {})
        named.__qualname__ = self._names.this_version + digest(str(signature))
        return named


def _remove(entry: FunctionType, prefix: str, keep: str | None = None) -> None:
    with suppress(OSError, RuntimeError):  # RuntimeError is Numba's for having no folder.
        for file in Path(FunctionCache(entry).cache_path).glob(f"*.{prefix}*"):
            if keep is None or keep not in file.name:
                file.unlink(missing_ok=True)
