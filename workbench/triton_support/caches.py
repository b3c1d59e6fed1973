"""Keep what is compiled for a target apart from a real GPU's kernels, and from stale ones."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
import triton
from triton.compiler import ASTSource
from triton.language import constexpr
from triton.runtime.jit import DependenciesFinder, JITCallable, JITFunction

from workbench.patches import replace
from workbench.triton_support.device import visible_device

_KEPT_KERNELS = 256
_tritons_key, _record_reference = ASTSource.hash, DependenciesFinder.record_reference
_kernels: dict[object, tuple[list[object], dict[int, Any]]] = {}
"""For a kernel and a target: the functions that it is made of, and its `device_caches`."""


def patch(undo: ExitStack) -> None:
    def put(kernel: Any, caches: object) -> None:
        vars(kernel)["device_caches"] = caches

    def key(source: Any) -> str:
        return str(disk_key(source) if visible_device() else _tritons_key(source))

    def record(finder: Any, value: object, *where: Any) -> None:
        """Triton passes over a module by its exact type, which the fake CUDA changes for torch."""
        if not isinstance(value, ModuleType):
            _record_reference(finder, value, *where)

    replace(undo, JITFunction, "device_caches", property(_device_caches, put))
    replace(undo, ASTSource, "hash", key)
    replace(undo, DependenciesFinder, "record_reference", record)


def disk_key(source: Any) -> str:
    """Triton's own key leaves out the names of files, which findings need, and does not follow a
    helper that a notebook defines anew. So both are added."""
    used = _dependencies(source.fn, {}).values()
    text = repr([_tritons_key(source), *map(_described, used)])
    return hashlib.sha256(text.encode()).hexdigest()


@contextmanager
def keeping_the_folder() -> Iterator[None]:
    """Inductor and Helion would move Triton's disk cache, for the rest of the process."""
    was_set = "TRITON_CACHE_DIR" in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("TRITON_CACHE_DIR", None)


def _device_caches(kernel: Any) -> Any:
    """Triton keeps its kernels by the device's number, and every target is device 0."""
    if (device := visible_device()) is None:
        return vars(kernel)["device_caches"]
    functions = [x for x in _dependencies(kernel, {}).values() if isinstance(x, JITCallable)]
    code = [*functions, *(function.src for function in functions)]
    key = id(kernel), device.target, triton.knobs.language.fp32_default
    known = _kernels.pop(key, None)
    if known is None or known[0] != code:
        known = code, defaultdict(partial(_binder, kernel))
    _kernels[key] = known
    if len(_kernels) > _KEPT_KERNELS:
        _kernels.pop(next(iter(_kernels)), None)
    return known[1]


def _binder(kernel: Any) -> tuple[Any, ...]:
    """Triton's own. It asks each tensor for its address and dtype, which no torch mode changes."""
    *caches, bind = kernel.create_binder()

    def past_modes(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return bind(*args, **kwargs)

    return *caches, past_modes


def _dependencies(function: Any, found: dict[int, object]) -> dict[int, object]:
    """A kernel's source, helpers and constants, any of which a notebook may have defined anew."""
    found[id(function)], found[id(function.src)] = function, function.src
    for value in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if isinstance(value, JITCallable) and id(value) not in found:
            _dependencies(value, found)
        elif isinstance(value, constexpr | int | float | str):
            found[id(value)] = value
    return found


def _described(dependency: Any) -> object:
    if not isinstance(dependency, JITCallable):
        return dependency
    return dependency.fn.__code__.co_filename, dependency.starting_line_number
