"""Convert between f32 and the narrower floats, on flat arrays. Codes are integers."""

import numpy as np

from workbench.emulator.native.regions import Array, cell_at, compiled, start_of

_MAGNITUDE, _INF = np.int32(0x7FFFFFFF), np.int32(0x7F800000)


@compiled
def from_bf16(codes: Array, out: Array) -> None:
    bits = cell_at(start_of(out), np.int32)
    for index in range(len(codes)):
        bits[index] = np.int32(codes[index]) << 16


@compiled
def from_f16(codes: Array, out: Array) -> None:
    """A NaN keeps its sign and its payload, and becomes quiet."""
    bits = cell_at(start_of(out), np.int32)
    for index in range(len(codes)):
        code = np.int32(codes[index])
        size = np.int32(code & 0x7FFF)
        subnormal = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.int32)
        normal = np.int32((size << 13) + (112 << 23))
        special = np.int32(size << 13 | _INF | (size > 0x7C00) << 22)
        magnitude = subnormal if size < 0x400 else normal if size < 0x7C00 else special
        bits[index] = np.int32(magnitude | (code & 0x8000) << 16)


@compiled
def from_bytes(codes: Array, values: Array, out: Array) -> None:
    for index in range(len(codes)):
        out[index] = values[np.uint8(codes[index])]


@compiled
def to_bf16(x: Array, out: Array) -> bool:
    """Round to nearest even. Returns whether there was a NaN, whose code is left to the caller."""
    bits, largest = cell_at(start_of(x), np.int32), np.int32(0)
    for index in range(len(x)):
        word = bits[index]
        largest = max(largest, np.int32(word & _MAGNITUDE))
        out[index] = np.int32(word + 0x7FFF + (word >> 16 & 1)) >> 16
    return largest > _INF  # type: ignore[return-value]


@compiled
def to_narrow(
    x: Array, out: Array, mantissa_bits: int, min_exponent: int, limit: float, has_minus_zero: bool
) -> bool:
    """The same for a format of fewer exponents. A magnitude over `limit` counts as that."""
    bits, largest = cell_at(start_of(x), np.int32), np.int32(0)
    shift, sign = np.int32(23 - mantissa_bits & 31), np.int32(-1 << 8 * out.itemsize - 1)
    most, least = np.float32(limit).view(np.int32), np.int32(min_exponent + 127 << 23)
    bias = np.int32((1 << shift - 1) - 1 - least + (1 << 23))
    # Adding this leaves a subnormal's code in the last bits of the sum.
    magic = np.int32(least + (shift << 23))
    for index in range(len(x)):
        word = bits[index]
        largest = max(largest, np.int32(word & _MAGNITUDE))
        size = min(np.int32(word & _MAGNITUDE), most)
        normal = np.int32(np.int32(size + bias + (size >> shift & 1)) >> shift)
        total = np.int32(size).view(np.float32) + np.int32(magic).view(np.float32)
        code = np.int32(np.float32(total).view(np.int32) - magic) if size < least else normal
        out[index] = code | sign if (word < 0) & (has_minus_zero | (code != 0)) else code
    return largest > _INF  # type: ignore[return-value]


@compiled
def transposed(x: Array, out: Array) -> None:
    """Swap the last two of three axes."""
    for matrix in range(len(x)):
        for row in range(out.shape[1]):
            for column in range(out.shape[2]):
                out[matrix, row, column] = x[matrix, column, row]
