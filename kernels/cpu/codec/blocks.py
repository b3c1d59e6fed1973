"""Quantize to, and dequantize from, 4-bit floats with one power-of-two scale a block."""

import math

import numpy as np

from workbench.formats.elements import ElementFormat
from workbench.formats.scales import NAN_SCALE, SCALE_BIAS

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    bits_of,
    full,
    inline,
    load,
    maximum,
    minimum,
    power_of_two,
    prefetch,
    read,
    reduce_max,
    step_of,
    store,
    where,
    write,
)

_PREFETCH_AHEAD = 512
_SIGN = 8


@inline
def magnitude_bits(values: Vector) -> Vector:
    """Integers that order as the magnitudes do, with NaN above inf."""
    return abs(values).view(f"int{bits_of(values.dtype)}")


@inline
def scale_byte(amax: Scalar, threshold: Scalar, element: ElementFormat) -> Scalar:
    """From the bits of a block's largest magnitude. A mantissa from `threshold` up adds one."""
    info = np.finfo(f"float{bits_of(amax.dtype)}")
    amax = amax.astype("int64")
    field = amax >> info.nmant
    plus_one = ((amax & (1 << info.nmant) - 1) >= threshold).astype("int64")
    byte = field + plus_one + (SCALE_BIAS - element.max_exponent - (info.maxexp - 1))
    is_inf_or_nan = field == 2 * info.maxexp - 1
    return where(is_inf_or_nan, NAN_SCALE, minimum(maximum(byte, 0), NAN_SCALE - 1))


@inline
def encode(values: Vector, byte: Scalar, element: ElementFormat) -> Vector:
    """Packed nibbles. The float adder does the rounding to nearest even."""
    info, word = np.finfo(values.dtype), f"uint{bits_of(values.dtype)}"
    magnitude = minimum(abs(values) * power_of_two(SCALE_BIAS - byte), element.largest)
    binade = maximum(magnitude, 2.0**element.min_exponent).view(word) >> info.nmant
    # The last place of `magic` is the format's ulp in this binade, so the sum counts ulps.
    magic = ((binade + (info.nmant - element.mantissa_bits)) << info.nmant).view(values.dtype)
    binades_up = binade - (info.maxexp - 1 + element.min_exponent)
    codes = (magnitude + magic).view(word) + (binades_up << element.mantissa_bits)
    codes = codes & 7 | values.view(word) >> (info.bits - 4) & _SIGN
    pairs = codes.joined().astype("uint8").view("uint16")
    return (pairs | pairs >> 4).astype("uint8") & where(byte < NAN_SCALE, byte.like(0xFF), 0)


@inline
def decode(
    data: Pointer, index: Scalar, byte: Scalar, out: Pointer, element: ElementFormat
) -> Vector:
    """One step of `out`, from the nibbles at `index` and their block's scale byte."""
    access = out.access
    info, word = np.finfo(access.compute_dtype), f"int{bits_of(access.compute_dtype)}"
    packed = load(data.cast("uint8", access.lanes // 2, access.loads), index >> 1)
    words = packed.view(f"uint{4 * access.lanes}").shuffle([0] * access.lanes).astype(word)
    codes = words >> [4 * lane for lane in range(access.lanes)]
    unsigned = codes & 7
    first_normal = (info.maxexp - 2 + element.min_exponent) << info.nmant
    normal = (unsigned << info.nmant - element.mantissa_bits) + first_normal
    ulp = 2.0 ** (element.min_exponent - element.mantissa_bits)
    subnormal = (unsigned.astype("int32").astype(access.compute_dtype) * ulp).view(word)
    magnitude = where(unsigned < 1 << element.mantissa_bits, subnormal, normal)
    values = (magnitude | (codes & _SIGN) << info.bits - 4).view(access.compute_dtype)
    return values * where(byte < NAN_SCALE, power_of_two(byte - SCALE_BIAS), math.nan)


@inline
def store_packed(data: Pointer, index: Scalar, packed: Vector) -> None:
    store(data.cast("uint8", packed.lanes), index >> 1, packed)


def quantize_blocks(
    task: int,
    scratch: Pointer,
    values: Pointer,
    data: Pointer,
    scales: Pointer,
    element: ElementFormat,
    blocks: int,
    blocks_per_task: int,
    block: int,
    threshold: int,
) -> None:
    for index in range(task * blocks_per_task, min((task + 1) * blocks_per_task, blocks)):
        start = index * block
        amax = magnitude_bits(full(values, 0))
        for at in range(start, start + block, step_of(values)):
            prefetch(values, at + _PREFETCH_AHEAD)
            amax = maximum(magnitude_bits(load(values, at)), amax)
        byte = scale_byte(reduce_max(amax), threshold, element)
        write(scales, index, byte)
        for at in range(start, start + block, step_of(values)):
            store_packed(data, at, encode(load(values, at), byte, element))


def dequantize_blocks(
    task: int,
    scratch: Pointer,
    values: Pointer,
    data: Pointer,
    scales: Pointer,
    element: ElementFormat,
    blocks: int,
    blocks_per_task: int,
    block: int,
) -> None:
    for index in range(task * blocks_per_task, min((task + 1) * blocks_per_task, blocks)):
        byte = read(scales, index)
        for at in range(index * block, (index + 1) * block, step_of(values)):
            store(values, at, decode(data, at, byte, values, element))
