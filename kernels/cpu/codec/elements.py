"""Decode elements by way of float16.

With its mantissa moved to the top of float16's, every element's code is a float16, subnormals
too. Only the bias differs, and a *gain* makes up for that:

    E4M3       s eeee mmm
    float16    s 0eeee mmm0000000    times 2^8
"""

from typing import NamedTuple

from workbench.formats.elements import E4M3, E4M3FNUZ, ElementFormat

from ..simd import Access, InstructionSet, Pointer, Scalar, Vector, load, where, widen

_HALF_NAN = 0x7E00


class Fields(NamedTuple):
    """Where an element's fields lie. Known at run time, they let one kernel take every format."""

    shift: Scalar
    sign_shift: Scalar
    magnitude_mask: Scalar
    nan_mask: Scalar
    nan: Scalar
    """Under its mask, a code that is NaN though float16 takes it for a number, or else none."""

    @classmethod
    def of(cls, element: ElementFormat) -> "Fields":
        mask = element.magnitude_mask
        nan = {E4M3: (mask, mask), E4M3FNUZ: (0xFF, 0x80)}.get(element, (mask, mask + 1))
        return cls(10 - element.mantissa_bits, 16 - element.bits, mask, *nan)


def gain_of(element: ElementFormat) -> float:
    return 2.0 ** (14 + element.min_exponent)


def load_codes(data: Pointer, index: Scalar, lanes: int, per_byte: int) -> Vector:
    """`lanes` codes from element `index` on, as uint16."""
    if per_byte == 1:
        return load(data.cast("uint8", lanes), index).astype("uint16")
    pairs = load(data.cast("uint8", lanes // 2), index >> 1).astype("uint32")
    return ((pairs | pairs << 12) & 0x000F000F).view("uint16")


def decode(codes: Vector, fields: Fields, isa: InstructionSet) -> Vector:
    """float32 values, short of their gain."""
    magnitude = codes & fields.magnitude_mask
    bits = magnitude << fields.shift | codes << fields.sign_shift & 0x8000
    bits = where(codes & fields.nan_mask == fields.nan, _HALF_NAN, bits)
    return widen(bits, Access("float16", codes.lanes, isa=isa))
