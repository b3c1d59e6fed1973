"""The C function that each thread runs: it takes tasks, and calls a kernel's body on each.

Its one argument is the address of a block of int64: the header below, and then a word for each of
the body's pointers and numbers. Threads take task numbers from a shared counter, so a slow core
takes fewer.
"""

from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any

import numba

from ..simd import (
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

NEXT_THREAD, NEXT_TASK, THREADS, TASKS, SCRATCH, SCRATCH_BYTES, ARGUMENTS = range(7)

# `entry_for` gives each copy of `_entry` its own values of these.
_body: Any = None
_unpack: Any = None


def _entry(address: int) -> None:
    block = pointer_to(address, "int64")
    thread = atomic_increment(block + NEXT_THREAD)
    if thread >= read(block, THREADS):  # The team is larger than this launch wants.
        return
    scratch = pointer_to(read(block, SCRATCH) + thread * read(block, SCRATCH_BYTES), "uint8")
    while True:
        task = atomic_increment(block + NEXT_TASK)
        if task >= read(block, TASKS):
            break
        _body(*_unpack(task, scratch, block + ARGUMENTS))
    store_fence(block)


def takes_a_word(kind: Hashable) -> bool:
    """A parameter's kind is an `Access`, `int`, `float`, or a compile-time constant."""
    return kind is int or kind is float or isinstance(kind, Access)


def entry_for(body: Callable[..., None], kinds: tuple[Hashable, ...]) -> FunctionType:
    @inline
    def unpack(task: int, scratch: Pointer, block: Pointer) -> tuple[Any, ...]:
        words = (read(block, index) for index in range(len(kinds)))
        return task, scratch, *(_argument(kind, words) for kind in kinds)

    inlined = numba.njit(forceinline=True, no_cpython_wrapper=True, **NUMBA_OPTIONS)(body)
    entry = FunctionType(_entry.__code__, {**globals(), "_body": inlined, "_unpack": unpack})
    entry.__qualname__ = body.__name__
    return entry


def compile_entry(entry: FunctionType, *, cache: bool = False) -> Any:
    return numba.cfunc("void(int64)", cache=cache, **NUMBA_OPTIONS)(entry)


def _argument(kind: Hashable, words: Iterator[Any]) -> Any:
    if not takes_a_word(kind):
        return None if kind is None else ConstantType(kind)
    if isinstance(kind, Access):
        return pointer_to(next(words), kind)
    return next(words).view("float64") if kind is float else next(words)
