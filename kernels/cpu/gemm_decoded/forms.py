"""An operand's format, as the table of int64 from which the kernel reads it."""

from functools import cache
from typing import NamedTuple

import numpy as np

from workbench.formats.elements import E2M1, INT8, ElementFormat
from workbench.formats.scales import RECIPES, ScaleFormat

from ..codec.elements import Fields, gain_of
from ..gemm_shared.ranges import Rows, from_row
from ..simd import Pointer, Scalar, inline

STEP = 16
"""Elements that are decoded at once."""
TWICE_E2M1 = tuple(int(2 * value) for value in E2M1.values)
LARGEST_INTEGER = max(TWICE_E2M1)
NO_FIT = -1

NIBBLES, BYTES, FLOAT16, BFLOAT16, INTEGERS = range(5)
STORAGE, DIGITS, LAST_PLACE, ZERO_BYTE, FIELDS = range(5)
"""The header. `DIGITS` counts a value's significant bits, `LAST_PLACE` is the exponent of the least
element, and `ZERO_BYTE` is `scale_range`'s."""
FACTORS = FIELDS + len(Fields._fields)
"""float64 for each scale byte: its worth, times the element's gain."""
UNITS = FACTORS + 256
"""float64 for each base: the worth of an integer 1."""
MULTIPLIERS = UNITS + 256
"""int32 for each base and scale byte: the integer that multiplies, in both halves, or `NO_FIT`."""


class Operand(NamedTuple):
    """From some row on."""

    rows: Rows
    form: Pointer
    log2_block: int
    late: Pointer
    """float32 scales, with `late_blocks` for each row. Without any, that is 0 and this holds 1."""
    late_blocks: int
    late_block: int


@inline
def row_of(operand: Operand, row: Scalar) -> Operand:
    late = operand.late + row * operand.late_blocks
    return operand._replace(rows=from_row(operand.rows, row), late=late)


@cache
def form_of(element: ElementFormat | str, scale: ScaleFormat) -> np.ndarray:
    """`element` may be "float16" or "bfloat16"."""
    scales = np.array(scale.values)
    if isinstance(element, str):
        storage, digits = {"float16": (FLOAT16, 11), "bfloat16": (BFLOAT16, 8)}[element]
        fields, gain = Fields(0, 0, 0, 0, 0), 1.0
    elif element == INT8:
        storage, digits, fields, gain = INTEGERS, 7, Fields(0, 0, 0, 0, 0), 1.0
    else:
        storage, digits = NIBBLES if element == E2M1 else BYTES, element.mantissa_bits + 1
        fields, gain = Fields.of(element), gain_of(element)
    zero_byte = 0
    last_place = 0 if isinstance(element, str) else element.min_exponent - element.mantissa_bits
    if scale.element:
        digits += scale.mantissa_bits + 1
        zero_byte = max(scale.values.index(each.zero_block_scale) for each in RECIPES.values())
    parts = [np.array([storage, digits, last_place, zero_byte, *fields], np.int64), scales * gain]
    if storage == NIBBLES:
        parts += _integer_scales(scales, scale)
    return np.concatenate([part.view(np.int64).ravel() for part in parts])


def _integer_scales(scales: np.ndarray, scale: ScaleFormat) -> list[np.ndarray]:
    """Bytes order as their scales do, so a row's scales are multiples of its base's last place."""
    least_normal = 2.0**scale.element.min_exponent if scale.element else 0
    exponents = np.frexp(np.maximum(np.nan_to_num(scales), least_normal))[1]
    last_places = np.ldexp(1.0, exponents - 1 - scale.mantissa_bits)
    integers = scales / last_places[:, None]
    fits = (integers * LARGEST_INTEGER < 2**15) & ~np.signbit(scales)
    multipliers = np.where(fits, np.floor(integers) * 0x10001, NO_FIT).astype(np.int32)
    return [last_places / 2, multipliers]
