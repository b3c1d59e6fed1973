"""`wb.vectorized`: a Numba function whose loops are compiled at one vector width."""

import re
from functools import lru_cache
from typing import Any

from numba.core.registry import CPUDispatcher

from workbench.arguments import as_integer, require_bool
from workbench.codegen.numba_loops.llvm_text import (
    data_operations,
    numbas_function,
    only_calls_scalar_math,
    users_frame,
)
from workbench.codegen.numba_loops.reasons import reason_for, scalar_math
from workbench.codegen.numba_loops.twins import Rewritten, why_not_rewritable
from workbench.codegen.numba_loops.vectorizer import Attempt, vectorize
from workbench.kernels.cpu.simd import HOST_FEATURES

WIDEST_BITS = 512 if "avx512f" in HOST_FEATURES else 256 if "avx" in HOST_FEATURES else 128
_WIDTHS = (8, 16, 32, 64, 128, 256, 512)
_END_OF_DEFINITION = re.compile(r"^(define .*?)((?: !\w+ !\d+)* \{)$", re.MULTILINE)


def vectorized(function: Any, bits: int, *, strict: bool = True) -> Any:
    """The same Numba function, with its innermost loops compiled for vectors of `bits`.

    A loop takes as many iterations at once as its widest element fits in `bits`, so the element's
    own size gives scalar code. The loops of the functions that it calls are included. Arithmetic is
    reordered only as far as the function's `fastmath` allows, and the original is left as it was.

    Like any Numba function it compiles at its first call, which raises `ValueError` with the line
    and the reason if a loop cannot take the width. With `strict=False` one loop that can is enough.
    """
    if isinstance(function, Vectorized):
        function = function.original
    if not isinstance(function, CPUDispatcher):
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"function = {name} is not a Numba function; pass one made by numba.njit. "
            "For wb.softmax, pass it vector_bits."
        )
    if obstacle := why_not_rewritable(function):
        raise ValueError(f"function = {function.__name__} {obstacle}; pass a plain njit function.")
    require_bool("strict", strict)
    bits = as_integer("bits", bits)
    usable = ", ".join(str(width) for width in _WIDTHS if width <= WIDEST_BITS)
    if bits > WIDEST_BITS:
        raise ValueError(
            f"bits = {bits} is wider than this CPU's vectors, which have {WIDEST_BITS} bits; "
            f"pass one of {usable}."
        )
    if bits not in _WIDTHS:
        raise ValueError(f"bits = {bits} is no vector's width; pass one of {usable}.")
    return _remembered(function, bits, strict)


class Vectorized(Rewritten):
    def __init__(self, original: Any, bits: int, strict: bool) -> None:
        self.bits, self.strict = bits, strict
        super().__init__(original)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.original, self.bits, self.strict)

    def __repr__(self) -> str:
        return f"wb.vectorized({self.__name__}, {self.bits})"

    def rewrite(self, compiled: Any) -> str:
        text, attempts = vectorize(compiled, self.bits)
        attempts = [each for each in attempts if _does_the_users_work(each, self.bits)]
        if not attempts:
            raise ValueError(
                f"bits = {self.bits} has no loop to apply to: {self.__name__} has none, or LLVM "
                "unrolled it whole or made it a call such as memcpy. Call the function as it is."
            )
        refusals = list(filter(None, map(self._refusal, attempts)))
        if len(refusals) == len(attempts) or (refusals and self.strict):
            others = " Pass strict=False to leave such a loop as it is."
            raise ValueError(
                f"bits = {self.bits} does not suit {self.__name__}. "
                + " ".join(dict.fromkeys(refusals))
                + others * (len(refusals) < len(attempts))
            )
        # Or code generation would merge neighbouring loads and stores into wider ones.
        return _END_OF_DEFINITION.sub(rf'\1 "prefer-vector-width"="{self.bits}"\2', text)

    def _refusal(self, attempt: Attempt) -> str | None:
        frame = users_frame(attempt.path)
        assert frame is not None
        loop = f"The loop at line {frame.line} of {frame.function}"
        if library := numbas_function(attempt.path):
            loop += f", in Numba's {library},"
        accessed = [x.shape[1] for x in data_operations(attempt.operations) if x.is_access]
        if self.bits < (least := min(accessed, default=8)):
            return f"{loop} has elements of {least} bits; pass bits = {least} for scalar code."
        is_hollow = attempt.lanes > 1 and only_calls_scalar_math(attempt.operations)
        if attempt.lanes == attempt.asked_lanes and not is_hollow:
            return None
        reason = (is_hollow and scalar_math(attempt.operations)) or reason_for([attempt])
        way_out = (
            "compile it with fastmath={'reassoc'} to allow that"
            if reason.cause == "order of a sum"
            else "wb.profile(..., target='cpu') says what to change"
        )
        return f"{loop} cannot take it, because {reason.text}; {way_out}."


def _does_the_users_work(attempt: Attempt, bits: int) -> bool:
    """Numba's own loops over shapes and strings do not, and need not take the width."""
    return users_frame(attempt.path) is not None and (
        attempt.path[-1].is_users
        or attempt.lanes * attempt.element_bits == bits
        or any(each.has_floats for each in attempt.operations)
    )


_remembered = lru_cache(maxsize=256)(Vectorized)


def _restored(original: Any, bits: int, strict: bool) -> Any:
    """Another machine may lack the width."""
    return vectorized(original, bits, strict=strict)
