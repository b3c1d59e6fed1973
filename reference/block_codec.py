"""Every block format's codec, by looking values up in its tables."""

import numpy as np

from workbench.formats.blocks import BlockFormat
from workbench.formats.elements import ElementFormat
from workbench.formats.scales import NAN_SCALE, SCALE_BIAS, Recipe, ScaleRule


def decode(
    codes: np.ndarray, scales: np.ndarray | None, format: BlockFormat, block: int | tuple[int, int]
) -> np.ndarray:
    """Codes [..., K] as float64, which holds them exactly.

    `scales` is bytes [..., K / block], or a float for each `block` of rows by columns.
    """
    values: np.ndarray = np.array(format.element.values)[codes & (1 << format.element.bits) - 1]
    if scales is None:
        return values
    with np.errstate(invalid="ignore"):
        if isinstance(block, int):
            values *= np.array(format.scale.values)[scales].repeat(block, -1)
        else:
            rows, cols = np.arange(codes.shape[-2])[:, None], np.arange(codes.shape[-1])
            values *= scales[..., rows // block[0], cols // block[1]]
    return values


def nearest_codes(values: np.ndarray, element: ElementFormat) -> np.ndarray:
    """Ties go to the even code, and what is too large to the largest."""
    sizes = np.array(element.values[: element.values.index(element.largest) + 1])
    midpoints = (sizes[:-1] + sizes[1:]) / 2
    down, up = (np.searchsorted(midpoints, abs(values), side) for side in ("left", "right"))
    codes = np.where(down % 2 == 0, down, up)
    return np.array(codes | np.signbit(values) << element.bits - 1, np.uint8)


def encode_by_rule(
    blocks: np.ndarray, format: BlockFormat, rule: ScaleRule
) -> tuple[np.ndarray, np.ndarray]:
    """Finite float64 [..., block] as codes, and a power of two's byte for each block."""
    element, largest = format.element, abs(blocks).max(-1, keepdims=True)
    half_mantissa, exponent = np.frexp(largest)
    limit = rule.limit(element) / 2
    doubles = half_mantissa >= limit if rule.inclusive else half_mantissa > limit
    scales = SCALE_BIAS + exponent - 1 - element.max_exponent + doubles
    scales = np.where(largest == 0, 0, scales.clip(0, NAN_SCALE - 1)).astype(np.uint8)
    return nearest_codes(blocks / np.array(format.scale.values)[scales], element), scales[..., 0]


def encode_by_recipe(
    blocks: np.ndarray, format: BlockFormat, recipe: Recipe, tensor_scale: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """Finite float32 [..., block] as codes, and a small float's byte for each block."""
    assert format.scale.element is not None
    largest, top = abs(blocks).max(-1, keepdims=True), np.float32(format.element.largest)
    in_turn, g = recipe.divides_in_turn, tensor_scale
    wanted = largest / top / g if in_turn else largest / (top * g)
    wanted = np.where(wanted == 0, recipe.zero_block_scale, np.maximum(wanted, recipe.least_scale))
    scales = nearest_codes(wanted, format.scale.element)
    s = np.array(format.scale.values, np.float32)[scales]
    scaled = blocks * (1 / g / s) if in_turn else blocks / (s * g)
    return nearest_codes(scaled, format.element), scales[..., 0]
