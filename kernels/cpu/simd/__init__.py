"""Explicit vectors for Numba code. All of the kernels' LLVM plumbing is behind this one face.

Two kinds of function make a kernel. `@compiled` ones are ordinary Numba code, with loops and
branches. `@inline` ones are plain Python that runs while compiling: each operation on a `Vector`
emits an instruction, so their loops unroll and their branches choose what to emit. Vectors have
the same operators in both.

A *step* is what one `load` or `store` moves: `Access.loads` registers of `Access.lanes` elements.
"""

from .arithmetic import (
    any_lane,
    astype,
    astype_like,
    copysign,
    fused_multiply_add,
    maximum,
    minimum,
    multiply_add,
    opaque,
    power_of_two,
    reduce_max,
    reduce_min,
    reduce_sum,
    sum_registers,
    where,
)
from .bridge import NUMBA_OPTIONS, ConstantType, compiled, inline, subroutine
from .byte_dot import ByteDot
from .exponential import (
    Window,
    exp,
    exp_in_window,
    is_outside,
    negligible_below,
    positions_in,
    window_around,
)
from .halves import widen
from .isa import (
    BEST_ISA,
    CACHE_LINE_BYTES,
    HAS_FMA,
    HOST_FEATURES,
    HOST_ISAS,
    INSTRUCTION_SETS,
    IS_X86,
    InstructionSet,
)
from .masks import first_lanes, lane_index, masked_load, masked_store
from .memory import (
    atomic_increment,
    buffer_for,
    cast,
    full,
    gather,
    load,
    one_register,
    pointer_to,
    prefetch,
    read,
    step_of,
    store,
    store_fence,
    strided,
    write,
)
from .pointer import Access, Pointer
from .vector import Scalar, Vector, bits_of, stack

__all__ = [
    "BEST_ISA",
    "CACHE_LINE_BYTES",
    "HAS_FMA",
    "HOST_FEATURES",
    "HOST_ISAS",
    "INSTRUCTION_SETS",
    "IS_X86",
    "NUMBA_OPTIONS",
    "Access",
    "ByteDot",
    "ConstantType",
    "InstructionSet",
    "Pointer",
    "Scalar",
    "Vector",
    "Window",
    "any_lane",
    "astype",
    "astype_like",
    "atomic_increment",
    "bits_of",
    "buffer_for",
    "cast",
    "compiled",
    "copysign",
    "exp",
    "exp_in_window",
    "first_lanes",
    "full",
    "fused_multiply_add",
    "gather",
    "inline",
    "is_outside",
    "lane_index",
    "load",
    "masked_load",
    "masked_store",
    "maximum",
    "minimum",
    "multiply_add",
    "negligible_below",
    "one_register",
    "opaque",
    "pointer_to",
    "positions_in",
    "power_of_two",
    "prefetch",
    "read",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "stack",
    "step_of",
    "store",
    "store_fence",
    "strided",
    "subroutine",
    "sum_registers",
    "where",
    "widen",
    "window_around",
    "write",
]
