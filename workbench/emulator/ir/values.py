"""How the emulator holds a value.

A value is a NumPy array with a leading axis over the programs that run together. Any axis may have
length 1 where the value is the same all along it, so splats and broadcasts cost nothing. Integers
are signed, since TTIR's have no sign; floats narrower than f32 are held as their bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.formats.elements import SMALL_FLOATS

Array = np.ndarray[Any, Any]

NARROW = {format.ir_name: format for format in SMALL_FLOATS if format.ir_name}
DTYPES: dict[str, np.dtype[Any]] = {
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{name: np.dtype(f"int{format.bits}") for name, format in NARROW.items()},
    "i1": np.dtype(bool),
    "ptr": np.dtype(np.int64),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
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
