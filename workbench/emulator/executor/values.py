"""How the executor holds a value.

A value is a NumPy array with a leading axis over the programs that run together. Any axis may have
length 1 where the value is the same all along it, so splats and broadcasts cost nothing. Integers
are signed, since TTIR's have no sign; floats narrower than f32 are held as their bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(dtype)
    for dtype, names in {
        np.bool_: "i1",
        np.int8: "i8 f8E4M3FN f8E5M2 f8E4M3FNUZ f8E5M2FNUZ",
        np.int16: "i16 f16 bf16",
        np.int32: "i32",
        np.int64: "i64 ptr",
        np.float32: "f32",
        np.float64: "f64",
    }.items()
    for name in names.split()
}
_SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def as_bits(value: Array) -> Array:
    return value.view(_SIGNED[value.itemsize])


def as_unsigned(value: Array) -> Array:
    return value.view(_UNSIGNED[value.itemsize])


def as_signed(value: Array) -> Array:
    """A true i1 is -1."""
    return -value.view(np.int8) if value.dtype == np.bool_ else value


def spread(value: Array, shape: tuple[int, ...]) -> Array:
    """`value` at `shape`, in memory of its own if it had to grow."""
    if value.shape == shape:
        return value
    whole = np.empty(shape, value.dtype)
    whole[...] = value
    return whole


def whole_tile(value: Array, shape: tuple[int, ...]) -> Array:
    """`value` with its tile written out. Programs that share it still do."""
    return spread(value, (len(value), *shape))


def common_shape(values: Sequence[Array]) -> tuple[int, ...]:
    return tuple(map(max, zip(*[value.shape for value in values], strict=True)))
