"""Specialize a kernel, bind its arguments by name, and launch it.

A kernel's body is `body(task, scratch, ...)`, where `scratch` is the thread's own bytes. Each
further parameter gets its value, by name, at one of three times:

    kernel(body, x=Access(...), tile=...)     compiling: each pointer's access, and constants
        .bind(tasks=..., threads=..., n=...)  planning: what many calls share
        (x=tensor)                            calling: the rest
"""

import ctypes
import inspect
import operator
import struct
from array import array
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..simd import CACHE_LINE_BYTES, Access, Pointer
from .disk_cache import load_or_compile
from .entry import (
    ARGUMENTS,
    NEXT_TASK,
    NEXT_THREAD,
    SCRATCH,
    SCRATCH_BYTES,
    TASKS,
    THREADS,
    compile_entry,
    entry_for,
    takes_a_word,
)
from .scratch import Part, allocate, borrow
from .threads import run_on_threads

Launch = Callable[..., None]
"""Takes, by name, the tensors (or their addresses) and the numbers that `Kernel.bind` left open."""
UnaryLaunch = Callable[[int, int], None]
"""Takes the addresses of `x` and `out`."""

_SCRATCH_GAP = 4096
"""Between threads: a prefetcher runs on past one scratch, and takes lines of the next."""
_OWN_SCRATCH_BYTES = 16 << 10
_NO_MEMORY = "A tensor has no memory (fake, or freed); pass a real one."
_launches: ContextVar[list["Kernel"] | None] = ContextVar("launches", default=None)


class Kernel:
    """A body, with an `Access` for each `Pointer` and a value for each compile-time constant.

    Parameters annotated `int` or `float` are 64-bit numbers that come later.
    """

    def __init__(self, body: Callable[..., None], /, **specialization: Hashable) -> None:
        self.name, self._body = body.__name__, body
        _task, _scratch, *parameters = inspect.signature(body, eval_str=True).parameters.values()
        numbers = {p.name: p.annotation for p in parameters if p.annotation in (int, float)}
        self._require_names(specialization, [p.name for p in parameters if p.name not in numbers])
        self.kinds: dict[str, Hashable] = {}
        for each in parameters:
            kind = self.kinds[each.name] = numbers.get(each.name) or specialization[each.name]
            if (each.annotation is Pointer) != isinstance(kind, Access):
                raise TypeError(f"{self.name}: {each.name} = {kind!r}; an Access is for a Pointer.")
        words = [name for name, kind in self.kinds.items() if takes_a_word(kind)]
        self._slots = {name: ARGUMENTS + index for index, name in enumerate(words)}

    def bind(self, *, tasks: int, threads: int, scratch_bytes: int = 0, **fixed: Any) -> Launch:
        """A fixed pointer is a tensor, a NumPy array, or a part of a `Workspace`."""
        template, start = self._prepare(tasks, threads, scratch_bytes, fixed)
        pointers, numbers = [], []
        for name, slot in self._slots.items():
            if isinstance(fixed.get(name), Part):
                pointers.append(("workspace", slot))
            elif name not in fixed and isinstance(self.kinds[name], Access):
                pointers.append((name, slot))
            elif name not in fixed:
                numbers.append((name, slot, _TO_WORD[self.kinds[name]]))
        wanted = {name for name, _ in pointers} | {name for name, _, _ in numbers}
        count = len(wanted)

        def launch(**arguments: Any) -> None:
            if len(arguments) != count:
                self._require_names(arguments, wanted)
            block = template[:]
            try:
                for name, slot in pointers:
                    value = arguments[name]
                    if not (address := value if type(value) is int else value.data_ptr()) and tasks:
                        raise ValueError(_NO_MEMORY)
                    block[slot] += address
                for name, slot, to_word in numbers:
                    block[slot] = to_word(arguments[name])
            except KeyError:
                self._require_names(arguments, wanted)
                raise
            start(block)

        return launch

    def bind_unary(
        self, *, tasks: int, threads: int, scratch_bytes: int = 0, **fixed: Any
    ) -> UnaryLaunch:
        """As `bind`, leaving only `x` and `out`. A small softmax is mostly call; this is less."""
        self._require_names(fixed, [name for name in self._slots if name not in ("x", "out")])
        template, start = self._prepare(tasks, threads, scratch_bytes, fixed)
        x_slot, out_slot = self._slots["x"], self._slots["out"]

        def launch(x_address: int, out_address: int) -> None:
            if not (x_address and out_address):
                raise ValueError(_NO_MEMORY)
            block = template[:]
            block[x_slot], block[out_slot] = x_address, out_address
            start(block)

        if template[THREADS] > 1 or template[SCRATCH_BYTES] > _OWN_SCRATCH_BYTES:
            return launch
        idle: list[tuple[array[int], int, object]] = []

        def small_launch(x_address: int, out_address: int) -> None:
            """Uses a block and its scratch again, one for each caller at a time."""
            if not (x_address and out_address) or _launches.get() is not None:
                return launch(x_address, out_address)
            try:
                block, address, _ = ready = idle.pop()
            except IndexError:
                block = template[:]
                owner, block[SCRATCH] = allocate(template[SCRATCH_BYTES])
                block, address, _ = ready = block, block.buffer_info()[0], owner
            block[NEXT_THREAD] = block[NEXT_TASK] = 0
            block[x_slot], block[out_slot] = x_address, out_address
            self._function(address)
            idle.append(ready)

        return small_launch

    def _prepare(
        self, tasks: int, threads: int, scratch_bytes: int, fixed: dict[str, Any]
    ) -> tuple["array[int]", Callable[["array[int]"], None]]:
        """The entry's block with the `fixed` arguments in it, and what runs a completed copy."""
        self._require_names(fixed, [name for name in self._slots if name in fixed])
        threads = max(min(threads, tasks), 1)
        scratch_bytes += -scratch_bytes % CACHE_LINE_BYTES
        if scratch_bytes and threads > 1:
            scratch_bytes += _SCRATCH_GAP
        template = array("q", [0] * (ARGUMENTS + len(self._slots)))
        template[THREADS], template[TASKS], template[SCRATCH_BYTES] = threads, tasks, scratch_bytes
        for name, value in fixed.items():
            to_word = _TO_WORD.get(self.kinds[name], _address)
            template[self._slots[name]] = (
                value.offset if isinstance(value, Part) else to_word(value)
            )

        def start(block: "array[int]") -> None:
            if (launches := _launches.get()) is not None:
                launches.append(self)
            if scratch_bytes:
                _owner, block[SCRATCH] = borrow(threads * scratch_bytes)
            if threads == 1:
                self._function(block.buffer_info()[0])
            else:
                run_on_threads(self._function, block.buffer_info()[0], threads)

        vars(start)["fixed"] = fixed  # The template has their addresses, so they must live.
        return template, start

    def assembly(self) -> str:
        """The machine code as text. The disk cache keeps none, so this compiles again."""
        return self._assembly

    @cached_property
    def _assembly(self) -> str:
        code = compile_entry(entry_for(self._body, tuple(self.kinds.values())))
        return str(code._library.get_asm_str())

    @cached_property
    def _function(self) -> Any:
        self._code = load_or_compile(self._body, tuple(self.kinds.values()))
        return ctypes.CFUNCTYPE(None, ctypes.c_int64)(self._code.address)

    def _require_names(self, given: Collection[str], wanted: Collection[str]) -> None:
        if unknown := sorted({*given} - {*wanted}):
            raise TypeError(f"{self.name} takes no {', '.join(unknown)} here.")
        if missing := sorted({*wanted} - {*given}):
            raise TypeError(f"{self.name} needs {', '.join(missing)}.")


kernel = lru_cache(maxsize=None, typed=True)(Kernel)
"""The same `Kernel` for the same arguments, so that it is compiled once."""


@contextmanager
def record_launches() -> Iterator[list[Kernel]]:
    launches: list[Kernel] = []
    token = _launches.set(launches)
    try:
        yield launches
    finally:
        _launches.reset(token)


def _address(memory: Any) -> int:
    return int(memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr())


def _float_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


_TO_WORD: dict[Hashable, Callable[[Any], int]] = {int: operator.index, float: _float_bits}
