"""Choose each block's scale, and round its elements."""

from typing import cast

import numpy as np

from workbench.formats.blocks import BlockFormat
from workbench.formats.elements import ElementFormat
from workbench.formats.scales import NAN_SCALE, SCALE_BIAS, Recipe

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    bits_of,
    compiled,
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


@inline
def _magnitude_bits(values: Vector) -> Vector:
    """Integers that order as the magnitudes do, with NaN above inf."""
    return abs(values).view(f"int{bits_of(values.dtype)}")


@compiled
def _largest_bits(values: Pointer, start: int, block: int) -> Scalar:
    amax = _magnitude_bits(full(values, 0))
    for at in range(start, start + block, step_of(values)):
        prefetch(values, at + _PREFETCH_AHEAD)
        amax = maximum(_magnitude_bits(load(values, at)), amax)
    return reduce_max(amax)


def _nearest_codes(values: Vector, element: ElementFormat) -> Vector:
    """The float adder does the rounding to nearest even."""
    info, word = np.finfo(values.dtype), f"uint{bits_of(values.dtype)}"
    magnitude = minimum(abs(values), element.largest)
    binade = maximum(magnitude, 2.0**element.min_exponent).view(word) >> info.nmant
    # The last place of `magic` is the format's ulp in this binade, so the sum counts ulps.
    magic = ((binade + (info.nmant - element.mantissa_bits)) << info.nmant).view(values.dtype)
    binades_up = binade - (info.maxexp - 1 + element.min_exponent)
    codes = (magnitude + magic).view(word) + (binades_up << element.mantissa_bits)
    sign = values.view(word) >> (info.bits - element.bits) & element.magnitude_mask + 1
    return codes & element.magnitude_mask | sign


@inline
def _store_codes(
    data: Pointer, index: Scalar, scaled: Vector, byte: Scalar, format: BlockFormat
) -> None:
    """A block whose scale is NaN gets zeros."""
    codes = _nearest_codes(scaled, format.element).joined().astype("uint8")
    if format.element.per_byte == 2:
        pairs, index = codes.view("uint16"), index >> 1
        codes = (pairs | pairs >> 4).astype("uint8")
    kept = where(byte == format.scale.nan, byte.like(0), 0xFF)
    store(data.cast("uint8", codes.lanes), index, codes & kept)


@inline
def _byte_by_rule(amax: Scalar, threshold: Scalar, format: BlockFormat) -> Scalar:
    """From the bits of a block's largest magnitude. A mantissa from `threshold` up adds one."""
    info = np.finfo(f"float{bits_of(amax.dtype)}")
    amax = amax.astype("int64")
    field = amax >> info.nmant
    plus_one = ((amax & (1 << info.nmant) - 1) >= threshold).astype("int64")
    byte = field + plus_one + (SCALE_BIAS - format.element.max_exponent - (info.maxexp - 1))
    is_inf_or_nan = field == 2 * info.maxexp - 1
    return where(is_inf_or_nan, NAN_SCALE, minimum(maximum(byte, 0), NAN_SCALE - 1))


def quantize_by_rule(
    task: int,
    scratch: Pointer,
    values: Pointer,
    data: Pointer,
    scales: Pointer,
    format: BlockFormat,
    blocks: int,
    blocks_per_task: int,
    block: int,
    threshold: int,
) -> None:
    for index in range(task * blocks_per_task, min((task + 1) * blocks_per_task, blocks)):
        byte = _byte_by_rule(_largest_bits(values, index * block, block), threshold, format)
        write(scales, index, byte)
        for at in range(index * block, (index + 1) * block, step_of(values)):
            scaled = load(values, at) * power_of_two(SCALE_BIAS - byte)
            _store_codes(data, at, scaled, byte, format)


@inline
def _byte_by_recipe(amax: Scalar, gain: Scalar, format: BlockFormat, recipe: Recipe) -> Scalar:
    largest, g, top = amax.view("float32"), gain.astype("float32"), format.element.largest
    wanted = largest / top / g if recipe.divides_in_turn else largest / (g * top)
    wanted = where(
        wanted == 0, recipe.zero_block_scale, maximum(wanted, wanted.like(recipe.least_scale))
    )
    byte = _nearest_codes(wanted, cast(ElementFormat, format.scale.element)).astype("int64")
    return where(largest < np.inf, byte, format.scale.nan)


@inline
def _scaled_by_recipe(values: Vector, scale: Scalar, gain: Scalar, recipe: Recipe) -> Vector:
    s, g = scale.astype("float32"), gain.astype("float32")
    scaled: Vector = values * (g.like(1) / g / s) if recipe.divides_in_turn else values / (s * g)
    return scaled


def quantize_by_recipe(
    task: int,
    scratch: Pointer,
    values: Pointer,
    data: Pointer,
    scales: Pointer,
    scale_values: Pointer,
    format: BlockFormat,
    recipe: Recipe,
    blocks: int,
    blocks_per_task: int,
    block: int,
    tensor_scale: float,
) -> None:
    """In two passes over a task's blocks, so that no element waits for its scale's divisions."""
    first, last = task * blocks_per_task, min((task + 1) * blocks_per_task, blocks)
    for index in range(first, last):
        amax = _largest_bits(values, index * block, block)
        write(scales, index, _byte_by_recipe(amax, tensor_scale, format, recipe))
    for index in range(first, last):
        byte = read(scales, index)
        for at in range(index * block, (index + 1) * block, step_of(values)):
            scale = read(scale_values, byte)
            scaled = _scaled_by_recipe(load(values, at), scale, tensor_scale, recipe)
            _store_codes(data, at, scaled, byte, format)
