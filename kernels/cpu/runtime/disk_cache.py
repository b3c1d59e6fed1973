"""Keep compiled kernels between processes, in Numba's cache folder.

Numba tells its files apart by a function's name, and watches one source file. So the name is made
to say everything: `{body}_{whose}_{code}_{parameters}`, of which the last three are digests.
"""

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.caching import FunctionCache

from ..simd import HOST_FEATURES
from .digest import PACKAGE, digest
from .entry import compile_entry, entry_for


def load_or_compile(body: Callable[..., None], kinds: tuple[Hashable, ...]) -> Any:
    entry = entry_for(body, kinds)
    if not body.__module__.startswith(PACKAGE):  # The digest follows only our own modules.
        return compile_entry(entry)
    # Other CPUs and environments may share the folder, and must not evict each other.
    whose = digest(body.__module__, sys.version, numba.__version__, sorted(HOST_FEATURES))
    any_version = f"{body.__name__}_{whose}_"
    this_version = f"{any_version}{digest(body, entry_for)}_"
    entry.__qualname__ = this_version + digest(kinds)
    try:
        code = compile_entry(entry, cache=True)
    except Exception:
        # No writable folder, a full disk or a damaged file. A real error is raised again.
        _remove(entry, entry.__qualname__)
        return compile_entry(entry)
    if not code.cache_hits:
        _remove(entry, any_version, keep=this_version)
    return code


def _remove(entry: FunctionType, prefix: str, keep: str | None = None) -> None:
    with suppress(OSError, RuntimeError):  # RuntimeError is Numba's for having no folder.
        for file in Path(FunctionCache(entry).cache_path).glob(f"*.{prefix}*"):
            if keep is None or keep not in file.name:
                file.unlink(missing_ok=True)
