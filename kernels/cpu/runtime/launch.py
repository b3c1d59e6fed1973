"""Compile a kernel, keep it on disk, and run its tasks on threads.

A kernel's body is `body(task, scratch, *arguments)`. Threads take task numbers from a shared
counter, so a slow core takes fewer; each thread has its own `scratch` bytes.
"""

import ctypes
import hashlib
import struct
import threading
from array import array
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch

from ..simd import (
    CACHE_LINE_BYTES,
    HOST_FEATURES,
    NUMBA_OPTIONS,
    Access,
    ConstantType,
    Pointer,
    atomic_increment,
    inline,
    pointer_to,
    read,
    store_fence,
)
from .threads import run_on_threads

Launch = Callable[..., None]
"""Takes the arguments that `Kernel.bind` left open: addresses, as a rule."""

# The block of int64 that a launch hands to every thread. The first two are counters.
_NEXT_THREAD, _NEXT_TASK, _TASKS, _SCRATCH, _SCRATCH_BYTES, _ARGUMENTS = range(6)
_KEPT_SCRATCH_BYTES = 4 << 20

_launches: ContextVar[list["Kernel"] | None] = ContextVar("launches", default=None)
_kept = threading.local()

# `Kernel._compile` gives each copy of `_entry` its own values of these.
_body: Any = None
_unpack: Any = None


def _entry(address: int) -> None:
    block = pointer_to(address, "int64")
    offset = atomic_increment(block + _NEXT_THREAD) * read(block, _SCRATCH_BYTES)
    scratch = pointer_to(read(block, _SCRATCH) + offset, "uint8")
    while True:
        task = atomic_increment(block + _NEXT_TASK)
        if task >= read(block, _TASKS):
            break
        _body(*_unpack(task, scratch, block + _ARGUMENTS))
    store_fence(block)


class Kernel:
    """A body specialized to its parameters.

    Each parameter is an `Access` (the launch passes an address), `int`, or any other value, which
    is a compile-time constant that the launch leaves out.
    """

    def __init__(self, body: Callable[..., None], *parameters: Hashable) -> None:
        self.name = body.__name__
        self._body, self._parameters = body, parameters

    def bind(self, tasks: int, threads: int, scratch_bytes: int, *last: int) -> Launch:
        """Fix the last arguments. What remains is quick, since a small softmax is mostly call."""
        threads = max(min(threads, tasks), 1)
        scratch_bytes += -scratch_bytes % CACHE_LINE_BYTES
        passed = sum(each is int or isinstance(each, Access) for each in self._parameters)
        template = array("q", (0, 0, tasks, 0, scratch_bytes, *[0] * (passed - len(last)), *last))
        fill = struct.Struct(f"{passed - len(last)}q").pack_into

        def launch(*first: int) -> None:
            if (launches := _launches.get()) is not None:
                launches.append(self)
            if tasks and 0 in first:
                raise ValueError("A tensor has no memory (fake, or freed); pass a real one.")
            block = template[:]
            _owner, block[_SCRATCH] = _scratch(threads * scratch_bytes)
            fill(block, 8 * _ARGUMENTS, *first)
            if threads == 1:
                self._function(block.buffer_info()[0])
            else:
                run_on_threads(self._function, block.buffer_info()[0], threads)

        return launch

    def assembly(self) -> str:
        """The machine code as text. The disk cache keeps none, so this compiles again."""
        return self._assembly

    @cached_property
    def _assembly(self) -> str:
        return str(self._compile(cached=False)._library.get_asm_str())

    @cached_property
    def _function(self) -> Any:
        try:
            # The digest that guards the cache covers only this package's source.
            ours = self._body.__module__.startswith(__name__.rsplit(".", 2)[0])
            self._code = self._compile(cached=ours)
        except Exception:
            # No writable folder, a full disk or a damaged file. A real error is raised again.
            self._code = self._compile(cached=False)
        return ctypes.CFUNCTYPE(None, ctypes.c_int64)(self._code.address)

    def _compile(self, *, cached: bool) -> Any:
        @inline
        def unpack(task: int, scratch: Pointer, block: Pointer) -> tuple[Any, ...]:
            words = (read(block, index) for index in range(len(self._parameters)))
            return task, scratch, *(_argument(parameter, words) for parameter in self._parameters)

        body = numba.njit(forceinline=True, no_cpython_wrapper=True, **NUMBA_OPTIONS)(self._body)
        entry = FunctionType(_entry.__code__, {**globals(), "_body": body, "_unpack": unpack})
        # Numba files its cache under this name and the CPU's, and watches only this file.
        identity = f"{_source_digest()}{self._parameters}{sorted(HOST_FEATURES)}"
        entry.__qualname__ = f"{self.name}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        return numba.cfunc("void(int64)", cache=cached, **NUMBA_OPTIONS)(entry)


kernel = cache(Kernel)


@contextmanager
def record_launches() -> Iterator[list[Kernel]]:
    launches: list[Kernel] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)


def _argument(parameter: Hashable, words: Iterator[Any]) -> Any:
    if isinstance(parameter, Access):
        return pointer_to(next(words), parameter)
    return next(words) if parameter is int else ConstantType(parameter)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _scratch(nbytes: int) -> tuple[torch.Tensor, int]:
    """Aligned memory and its address. A small piece is kept: allocating takes a microsecond."""
    size, owner, address = getattr(_kept, "scratch", (-1, None, 0))
    if owner is None or size < nbytes:
        owner = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        address = owner.data_ptr()
        if nbytes <= _KEPT_SCRATCH_BYTES:
            _kept.scratch = nbytes, owner, address
    return owner, address
