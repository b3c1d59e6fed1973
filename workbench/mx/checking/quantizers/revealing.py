"""Values on which a quantizer's mistakes show, and on which the recipes differ."""

import math

import numpy as np
import torch

from workbench.arguments import as_integer
from workbench.formats.blocks import (
    Block,
    BlockFormat,
    block_for,
    check_whole_blocks,
    checked_format,
    table_shape,
    tile_of,
)
from workbench.formats.elements import ElementFormat
from workbench.formats.scales import FLOAT_RECIPES, SCALE_RULES
from workbench.mx.float_scales import by_element
from workbench.tensors import float_name

_STEP = 2.0**-7
"""The last place of a bfloat16 from 1 to 2, so that every dtype holds these values."""
_SMALL = (2.0**-13, 2.0**-20, 2.0**-40, 2.0**-122, 2.0**-130)
"""Between NVFP4's two least scales; under two floors; where a reciprocal overflows; subnormal."""
_NVFP4_TOP = 2688 * 2.0**-8
"""It makes the tensor scale a power of two, without which there would be no ties."""


def revealing_values(
    rows: int,
    k: int,
    *,
    format: str | BlockFormat = "mxfp4",
    block: Block | None = None,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> torch.Tensor:
    """[rows, k] values for a quantizer, and then for `check_quantizer`.

    They have ties, values that saturate, and blocks that are zero, tiny, or on either side of each
    scale rule's step. It takes 32 blocks to hold them all, so vary `seed` where there are fewer.
    """
    for name, value in {"rows": rows, "k": k, "seed": seed}.items():
        if as_integer(name, value, "pass one such as 128") < 0:
            raise ValueError(f"{name} = {value} is negative; pass 0 or more.")
    float_name("dtype", dtype)
    format = checked_format(format)
    block, shape, element = block_for(format, block), (rows, k), format.element
    if not format.has_float_scales:
        check_whole_blocks(k, block)
    random, table = np.random.default_rng(seed), table_shape(block, shape)

    # A block's largest magnitude is its top, from 1 to 2, times its power of two.
    kinds = _kinds(element)
    picks = (np.arange(math.prod(table)) + seed * math.prod(table)).reshape(table) % len(kinds)
    tops, powers = np.moveaxis(np.array(kinds)[picks], -1, 0)
    powers = np.where(np.isnan(powers), np.exp2(random.integers(-4, 3, table)), powers)
    tops = np.where(np.isnan(tops), random.uniform(1, 2, table), tops)
    if format.has_tensor_scale and tops.size:
        tops[-1, -1], powers[-1, -1] = _NVFP4_TOP / 8, 8
    top, power = (by_element(torch.from_numpy(x), block, shape).numpy() for x in (tops, powers))

    values, chance = random.choice(_telling(element), shape), random.random(shape)
    values = np.where((values > top) | (chance < 0.2), random.random(shape) * top, values)
    values = np.where(chance > 0.9, random.uniform(0.85, 1, shape) * top, values)
    height, width = tile_of(block, shape)
    rows_of_tops = _one_in_each(rows, height, table[::-1], random).T
    values[rows_of_tops, _one_in_each(k, width, table, random)] = tops
    return torch.from_numpy(values * power * random.choice([-1, 1], shape)).to(dtype)


def _one_in_each(
    size: int, side: int, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """A random place in each block of an axis, whose blocks are the last axis of `shape`."""
    starts = np.arange(0, size, side)
    return np.asarray(starts + random.integers(0, np.minimum(side, size - starts), shape))


def _kinds(element: ElementFormat) -> list[tuple[float, float]]:
    """Each block's top and power of two, in turn. NaN is a random one."""
    binade = 2.0**element.max_exponent
    exact = sorted({recipe.largest(element) / binade for recipe in FLOAT_RECIPES.values()})
    own, limits = element.largest / binade, {x.limit(element) for x in SCALE_RULES.values()}
    steps = sorted({limit + side * _STEP for limit in limits for side in (-1, 0, 1)})
    tops = [top for top in (*exact, *reversed(steps)) if 1 <= top < 2]
    kinds = [(own, math.nan), (math.nan, math.nan), (1.0, 0.0), *((top, math.nan) for top in tops)]
    kinds += [(math.nan, power) for power in _SMALL]
    return kinds + [(math.nan, math.nan)] * (31 - len(kinds))  # A prime, to fit no row's length.


def _telling(element: ElementFormat) -> np.ndarray:
    """The element's values, the ties between them, and near misses, with the last binade at 1."""
    sizes = np.array(element.values[: element.values.index(element.largest) + 1])
    ties = (sizes[:-1] + sizes[1:]) / 2
    near = [ties * (1 + sign * 2.0**-13) for sign in (-1, 1)]
    return np.asarray(np.concatenate([sizes, ties, ties, *near]) / 2.0**element.max_exponent)
