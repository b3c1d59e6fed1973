"""The code of the Numba functions that a call runs: the user's, and our own kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from math import inf
from typing import Any

from numba.core.dispatcher import Dispatcher

from workbench.codegen.bounds import run_checked
from workbench.codegen.code import Code
from workbench.codegen.cpu_assembly import Listing
from workbench.instructions import Instruction, Role, by_width, main_width
from workbench.kernels.cpu.runtime import Kernel, record_launches
from workbench.kernels.cpu.simd import Access
from workbench.patches import SharedPatches, replace

_PLUMBING = ("numba.", "workbench.emulator.native")  # Typed lists, say, and the emulator's loops.
_Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_run: ContextVar[_Run | None] = ContextVar("run_numba_calls", default=None)
run_numba = Dispatcher.__call__


class CpuCode(Code):
    target = "cpu"

    def __init__(
        self, name: str, assembly: str, llvm_ir: str | None = None, scratch_bits: float = inf
    ) -> None:
        """Loads of `scratch_bits` or more are left out, as those of shared memory are on a GPU."""
        self.name, self._listing = name, Listing(assembly)
        self._llvm_ir, self._scratch_bits = llvm_ir, scratch_bits

    @cached_property
    def assembly(self) -> str:
        return str(self._listing)

    @property
    def ir(self) -> dict[str, str]:
        return {"llir": self._llvm_ir} if self._llvm_ir else {}

    @cached_property
    def code_hash(self) -> str:
        return self._listing.digest()

    @property
    def registers(self) -> int:
        return self._listing.vector_registers()

    @property
    def spill_bytes(self) -> int:
        slots = {each.kind: each.bits for each in self._instructions if each.role == "spill"}
        return sum(slots.values()) // 8

    @property
    def warnings(self) -> tuple[str, ...]:
        loads = by_width(self._counted(self._listing.inner_loops()), "load")
        if not loads or self._counted(self._listing.vector_loops()):
            return ()
        return (
            f"Scalar loads: {self.load_bits} bits at a time. Numba vectorizes simple loops over "
            "contiguous arrays, and a floating-point sum only under fastmath={'reassoc'}. "
            "wb.profile(..., target='cpu') gives each loop's reason.",
        )

    @cached_property
    def _instructions(self) -> list[Instruction]:
        return self._counted(self._listing.instructions())

    def _counted(self, instructions: list[Instruction]) -> list[Instruction]:
        return [x for x in instructions if x.role != "load" or x.bits < self._scratch_bits]

    def _main_width(self, *roles: Role) -> int | None:
        """That of the vector loops, if any, since their scalar remainders may have more text."""
        in_vector_loops = by_width(self._counted(self._listing.vector_loops()), *roles)
        return main_width(in_vector_loops) or super()._main_width(*roles)


def record_cpu_code(call: Callable[[], object]) -> list[Code]:
    """Make the call, and return the code of each compiled function that Python entered."""
    launches: list[Any]

    def run_and_record(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run_checked(function, args, kwargs)
        if function._can_compile:  # Its copy with bounds checks may have run in its place.
            function.compile(_argument_types(function, args, kwargs))
        launches.append((function, signature_of(function, args, kwargs)))
        return result

    with record_launches() as launches, numba_calls_through(run_and_record):
        call()
    read = cache(lambda each: read_our_kernel(each) if isinstance(each, Kernel) else _read(*each))
    return [read(launch) for launch in launches]


@contextmanager
def numba_calls_through(run: _Run) -> Iterator[None]:
    """Hand this thread's calls of the user's Numba functions to `run`, which makes them."""
    token = _run.set(run)
    try:
        with _intercepting.applied():
            yield
    finally:
        _run.reset(token)


def _intercept(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (run := _run.get()) and not str(function.py_func.__module__).startswith(_PLUMBING):
        return run(function, args, kwargs)
    return run_numba(function, *args, **kwargs)


_intercepting = SharedPatches(lambda undo: replace(undo, Dispatcher, "__call__", _intercept))


def signature_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The argument types of the overload that a call used."""
    if (types := _argument_types(function, args, kwargs)) in function.overloads:
        return types
    known = [overload.signature for overload in function.overloads.values()]
    chosen = function.typingctx.resolve_overload(function.py_func, known, types, {})
    return tuple((chosen or known[0]).args)


def _argument_types(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    keywords = {name: function.typeof_pyval(value) for name, value in kwargs.items()}
    return tuple(function.fold_argument_types([*map(function.typeof_pyval, args)], keywords)[1])


def read_our_kernel(kernel: Kernel) -> Code:
    """A kernel on 16-bit floats keeps its working values in f32, at twice its operand's width."""
    scratch_bits = inf
    operand = next(iter(kernel.kinds.values()), None)
    if isinstance(operand, Access) and operand.dtype != operand.compute_dtype:
        widened = min(32 * operand.lanes, operand.isa.vector_bits)
        scratch_bits = widened if widened > 16 * operand.lanes else inf
    return CpuCode(kernel.name, kernel.assembly(), scratch_bits=scratch_bits)


def _read(function: Any, types: tuple[Any, ...]) -> Code:
    compiled = function.overloads[types]
    if function.stats.cache_hits:  # The disk cache keeps no text, so compile the same thing again.
        compiled = function._compiler.compile(types, compiled.signature.return_type)
    library = compiled.library
    return CpuCode(function.__name__, library.get_asm_str(), library.get_llvm_str())
