"""16-bit floats, which live in memory as integers and in registers as float32."""

from .arithmetic import minimum, opaque, where
from .pointer import Access
from .vector import Vector

_REBIAS = (127 - 15) << 23
_QUIET_BIT = 1 << 22
_F16_MIN_NORMAL = 2.0**-14


def lane_order(access: Access) -> list[int]:
    """Which element of a load each lane holds."""
    order = list(range(access.lanes))
    return order[::2] + order[1::2] if _in_pairs(access) else order


def _in_pairs(access: Access) -> bool:
    # Two bfloat16 in a word come apart with a shift and a mask, and no shuffle.
    return access.dtype == "bfloat16" and access.any_order and access.lanes >= 8


def widen(bits: Vector, access: Access) -> Vector:
    """The float32 values of 16-bit floats' bits."""
    if _in_pairs(access):
        pairs = bits.view("uint32")
        return (pairs << 16).shuffle(range(access.lanes), pairs & 0xFFFF0000).view("float32")
    if access.dtype == "bfloat16":
        return (bits.astype("uint32") << 16).view("float32")
    if access.isa.converts_f16:
        return _convert_f16(bits, access.isa.vector_bits)
    word = bits.astype("uint32")
    unsigned = word & 0x7FFF
    normal = (unsigned << 13) + _REBIAS
    subnormal = (unsigned.astype("int32").astype("float32") * 2.0**-24).view("uint32")
    result = where(unsigned < 0x400, subnormal, where(unsigned < 0x7C00, normal, normal + _REBIAS))
    return (result | (word & 0x8000) << 16).view("float32")


def _convert_f16(bits: Vector, vector_bits: int) -> Vector:
    if 16 * bits.lanes == vector_bits:
        half = bits.lanes // 2
        parts = (bits.shuffle(range(at, at + half)) for at in (0, half))
        low, high = (_convert_f16(part, vector_bits) for part in parts)
        return low.shuffle(range(bits.lanes), high)
    values = bits.view("float16").astype("float32")
    # Seeing through the conversion, LLVM would take maxima in float16, which x86 cannot.
    return opaque(values, pinned=False) if 32 * bits.lanes >= 128 else values


def narrow(values: Vector, access: Access) -> Vector:
    """Round float32 to nearest even, and return the bits."""
    word = values.view("uint32")
    if access.dtype == "bfloat16":
        rounded = word + 0x8000 if access.never_ties else word + 0x7FFF + (word >> 16 & 1)
        if not access.short_nans:
            rounded = where(values == values, rounded, word | _QUIET_BIT)
        if not _in_pairs(access):
            return (rounded >> 16).astype("uint16")
        half = access.lanes // 2
        even, odd = rounded.shuffle(range(half)), rounded.shuffle(range(half, access.lanes))
        picks = [lane + access.lanes * (lane % 2) for lane in range(access.lanes)]
        return (even >> 16).view("uint16").shuffle(picks, odd.view("uint16"))
    if access.isa.converts_f16:
        return values.astype("float16").view("uint16")
    size = abs(values)
    unsigned = size.view("uint32")
    normal = minimum((unsigned - _REBIAS + 0xFFF + (unsigned >> 13 & 1)) >> 13, 0x7C00)
    # The last place of a float32 near 0.5 is float16's smallest subnormal.
    subnormal = (size + 0.5).view("uint32") & 0x7FF
    result = where(size < _F16_MIN_NORMAL, subnormal, where(size == size, normal, 0x7E00))
    return (result | word >> 16 & 0x8000).astype("uint16")
