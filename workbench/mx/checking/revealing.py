"""Operands on which mistakes show, and which the accumulator adds exactly."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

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
from workbench.formats.elements import E4M3FNUZ, INT8, SMALL_FLOATS, ElementFormat
from workbench.mx.checking.bound import Accumulator
from workbench.mx.checking.least_bits import least_bit_of_each_row, magnitudes, unscaled_values
from workbench.mx.operands import PLAIN_DTYPES, Operand
from workbench.mx.shapes import require_summable
from workbench.mx.tensor import MXTensor

FormatLike: TypeAlias = str | BlockFormat | torch.dtype

_TENSOR_SCALES = (0.375, 0.75)
"""No power of two, so that leaving one out or inverting it looks like nothing else."""
_FLOAT_SCALES = np.array([3, 5, 6, 7, 9, 10, 11]) / 8
"""The same holds for these, which have few bits."""
_WEIGHT_TILE = (128, 128)
_ROW_SPREAD = 1.3
"""How far the product of two norms may exceed that of typical rows."""


class _Variety(NamedTuple):
    mantissa_bits: int
    """Those that are random, in an element of more than four bits or in NVFP4's scale."""
    spread: int
    """Of the scales' exponents."""


_VARIETIES = [_Variety(10, 3), *(_Variety(bits, 1) for bits in range(10, -1, -1))]


def revealing_operands(
    m: int,
    n: int,
    k: int,
    *,
    block: Block | None = None,
    seed: int = 0,
    format: FormatLike | tuple[FormatLike, FormatLike] = "mxfp4",
    groups: int | None = None,
    accumulator: torch.dtype | int = torch.float32,
    target: str | None = None,
    promote_every: int | None = None,
) -> tuple[Any, Any]:
    """Random `a` [m, k] and `b` [n, k] on which each mistake that `check` knows gives its own
    wrong output, given over 32 rows, and four blocks or more. The exception is `operands_rounded`,
    since 16 bits hold these values.

    `format` is a block format, the dtype of a plain tensor, or a pair for `a` and `b`. `block`
    may be a pair too; under float scales it is ((1, 128), (128, 128)) by default. With `groups`,
    `b` is [groups, n, k]. Scales differ from block to block, and the values are as varied as
    `check`'s `accumulator`, `target` and `promote_every` can add exactly at this k.
    """
    sizes = {"m": m, "n": n, "k": k, "seed": seed, "groups": groups or 0}
    for name, value in sizes.items():
        if as_integer(name, value, "pass one such as 128") < 0:
            raise ValueError(f"{name} = {value} is negative; pass 0 or more.")
    require_summable(k)
    pair = format if isinstance(format, tuple | list) else (format, format)
    if len(pair) != 2:
        raise ValueError(f"format has {len(pair)} entries; pass one, or a pair for a and b.")
    is_pair = isinstance(block, tuple | list) and len(block) == 2
    is_pair = is_pair and any(isinstance(each, tuple | list | None) for each in block)  # type: ignore[union-attr]
    blocks: Any = block if is_pair else (block, block)
    makers = [_Maker(*each) for each in zip(pair, blocks, _TENSOR_SCALES, strict=True)]
    for maker in makers:
        if isinstance(maker.block, int):
            check_whole_blocks(k, maker.block)
    if blocks[1] is None and isinstance(makers[1].block, tuple):
        makers[1].block = _WEIGHT_TILE
    adder, random = Accumulator.of(accumulator, target, promote_every), np.random.default_rng(0)
    short, stretch, short_bits = adder.short_sums, 0, 0
    if short is not None:
        stretch = short.length(*(maker.make((0, k), _VARIETIES[0], random) for maker in makers))
        short_bits = short.adder.result_bits

    # For the product of two rows' norms, in least bits. Their terms of one sign come to under half.
    most_norm = 2 << adder.bits
    steps = [0, 0]
    while True:
        found = (x.typical_sizes(_VARIETIES[step]) for x, step in zip(makers, steps, strict=True))
        norms, element_norms = zip(*found, strict=True)
        is_short = stretch * math.prod(element_norms) * _ROW_SPREAD <= 2 << short_bits
        open_sides = [side for side in (0, 1) if steps[side] < len(_VARIETIES) - 1]
        if (k * math.prod(norms) <= most_norm and is_short) or not open_sides:
            break
        steps[max(open_sides, key=norms.__getitem__)] += 1
    random, shapes = (
        np.random.default_rng(seed),
        ((m, k), (n, k) if groups is None else (groups, n, k)),
    )
    a, b = (
        maker.make(shape, _VARIETIES[step], random)
        for maker, shape, step in zip(makers, shapes, steps, strict=True)
    )
    return a, b


class _Maker:
    def __init__(self, format: FormatLike, block: Block | None, tensor_scale: float) -> None:
        if isinstance(format, torch.dtype) and format not in PLAIN_DTYPES:
            raise TypeError(
                f"format = {format} is no plain operand; use bfloat16, float16 or float8."
            )
        self.format = format if isinstance(format, torch.dtype) else checked_format(format)
        self.block = block_for(self.format, block) if isinstance(self.format, BlockFormat) else None
        self._tensor_scale = tensor_scale

    def typical_sizes(self, variety: _Variety) -> tuple[float, ...]:
        """The root mean square of a row's values, and of its elements alone, in least bits."""
        sample = _Maker(self.format, None, self._tensor_scale)
        side = sample.make((2, 1 << 13), variety, np.random.default_rng(0))
        bare = replace(side, scales=None, tensor_scale=None) if isinstance(side, MXTensor) else side
        return tuple(
            float((unscaled_values(x).square().mean(-1).sqrt() / least_bit_of_each_row(x)).max())
            for x in map(magnitudes, (side, bare))
        )

    def make(
        self, shape: tuple[int, ...], variety: _Variety, random: np.random.Generator
    ) -> Operand:
        format, (*rows, k) = self.format, shape
        if isinstance(format, torch.dtype):
            return _plain(shape, format, variety, random)
        element, scale = format.element, format.scale
        if element.per_byte == 2:
            data, lift = random.integers(0, 256, (*rows, k // 2), np.uint8), np.zeros(1, int)
        elif element == INT8:
            data, lift = _integers(shape, variety, random), np.full(1, -element.max_exponent)
        else:
            data, lift = _codes_in_two_binades(shape, element, variety, random)
        table = table_shape(self.block, shape)
        if format.has_float_scales:
            if tile_of(self.block, shape)[0] > 1:  # One scale serves rows of every size.
                lift = np.full(1, 1 - element.max_exponent)
            # No scale equals the one before it.
            steps = random.integers(1, len(_FLOAT_SCALES), math.prod(table)).cumsum()
            floats = np.ldexp(_FLOAT_SCALES[steps % len(_FLOAT_SCALES)].reshape(table), lift)
            return MXTensor(data, floats.astype(np.float32), self.block, format=format)
        exponents = random.integers(-variety.spread, 1, table, np.int8) + lift
        scales = scale.one + (exponents << scale.mantissa_bits)
        if not format.has_tensor_scale:
            return MXTensor(data, scales.astype(np.uint8), self.block, format=format)
        scales += _mantissas(table, scale.mantissa_bits, variety, random)
        gains = self._tensor_scale * (1 + np.arange(math.prod(rows[:-1])) % 2)
        return MXTensor(
            data, scales.astype(np.uint8), self.block, format=format, tensor_scale=gains
        )


def _mantissas(
    shape: tuple[int, ...], bits: int, variety: _Variety, random: np.random.Generator
) -> np.ndarray:
    kept = min(bits, variety.mantissa_bits)
    return np.asarray(random.integers(0, 1 << kept, shape, np.int16) << bits - kept)


def _codes_in_two_binades(
    shape: tuple[int, ...], element: ElementFormat, variety: _Variety, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each row takes the next two, so that every finite code occurs. Also returns the exponent
    that lifts a row's values to about 1."""
    last, bits = element.values.index(element.largest), element.mantissa_bits
    lowest = (2 * np.arange(shape[-2], dtype=np.int16) % ((last >> bits) + 1))[:, None]
    codes = lowest + random.integers(0, 2, shape, np.int16) << bits
    codes = codes + _mantissas(shape, bits, variety, random)
    codes = np.where(codes > last, codes - (1 << bits), codes)
    signs = random.integers(0, 2, shape, np.int16) << element.bits - 1
    codes |= signs * (codes > 0) if element == E4M3FNUZ else signs  # Its -0 is NaN.
    return codes.astype(np.uint8), -lowest - element.min_exponent


def _integers(shape: tuple[int, ...], variety: _Variety, random: np.random.Generator) -> np.ndarray:
    """Over the whole range of int8, with the low bits zero."""
    kept = min(7, variety.mantissa_bits + 1)
    return (random.integers(-1 << kept, 1 << kept, shape) << 7 - kept).astype(np.int8)


def _plain(
    shape: tuple[int, ...], dtype: torch.dtype, variety: _Variety, random: np.random.Generator
) -> torch.Tensor:
    """From 0.5 to 2 in size."""
    bits = next(x.mantissa_bits for x in SMALL_FLOATS if str(dtype) == f"torch.{x.dtype_name}")
    sizes = 1 + _mantissas(shape, bits, variety, random) * np.float32(0.5**bits)
    return torch.from_numpy(
        sizes * random.choice(np.array([-1, -0.5, 0.5, 1], np.float32), shape)
    ).to(dtype)
