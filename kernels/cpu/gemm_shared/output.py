"""Round each exact sum once, and store it."""

import math
from typing import NamedTuple

from workbench.formats.elements import BF16, F16

from ..simd import (
    BEST_ISA,
    Pointer,
    Scalar,
    Vector,
    compiled,
    copysign,
    inline,
    maximum,
    minimum,
    read,
    step_of,
    store,
    where,
    write,
)
from .epilogue import apply_epilogue

OUTPUTS = ("float64", "float32", "float16", "bfloat16")
_HALVES = {half.dtype_name: half for half in (F16, BF16)}


@inline
def _store_rounded(out: Pointer, dtype: str, values: Vector, spare: Pointer) -> None:
    if half := _HALVES.get(dtype):
        # The way to 16 bits leads through float32, so round first, or it would round twice.
        binade = (abs(values).view("int64") >> 52 << 52).view("float64")
        binade = minimum(maximum(binade, 2.0**half.min_exponent), 2.0**128)  # inf - inf is NaN
        magic = binade * (1.5 * 2.0 ** (52 - half.mantissa_bits))
        values = copysign(values + magic - magic, values)
        values = where(values == values, values, math.nan)
    like = spare.access
    target = out.cast(dtype, like.lanes, like.loads).with_access(short_nans=True, isa=like.isa)
    store(target, 0, values.astype(target.access.compute_dtype))


@compiled
def _store_as(out: Pointer, out_kind: int, values: Vector, spare: Pointer) -> None:
    """`out_kind` is an index into OUTPUTS, so that one compiled kernel serves them all."""
    if out_kind == 0:
        _store_rounded(out, "float64", values, spare)
    elif out_kind == 1:
        _store_rounded(out, "float32", values, spare)
    elif out_kind == 2:
        _store_rounded(out, "float16", values, spare)
    else:
        _store_rounded(out, "bfloat16", values, spare)


class Output(NamedTuple):
    """One matrix of it."""

    start: Pointer
    row_bytes: int
    kind: int
    itemsize: int
    batch: int
    epilogue: int
    """The address of its table, or 0."""


@inline
def rounds_again(out: Output) -> Scalar:
    """Whether a float64 sum goes straight on to a narrower type."""
    is_direct: Scalar = (out.kind != 0) & (out.epilogue == 0)
    return is_direct.astype("int64")


@compiled
def store_sums(out: Output, row: int, col: int, columns: int, sums: Vector, spare: Pointer) -> None:
    """`sums` are one step of `spare`, through which they go if only some `columns` count."""
    if out.epilogue:
        sums = apply_epilogue(sums, out.epilogue, (out.batch, row, col, columns), spare)
    target, staged = out.start + (row * out.row_bytes + col * out.itemsize), _as_bytes(spare)
    is_whole = columns == step_of(spare)
    _store_as(target if is_whole else staged, out.kind, sums, spare)
    for index in range(0 if is_whole else columns * out.itemsize):
        write(target, index, read(staged, index))


@inline
def _as_bytes(pointer: Pointer) -> Pointer:
    return pointer.with_access(dtype="uint8", lanes=1, loads=1, isa=BEST_ISA)
