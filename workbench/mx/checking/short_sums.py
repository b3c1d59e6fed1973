"""Bound what the short accumulator of an fp8 tensor core loses.

Such a unit adds a group of products at a time. It cuts each product, and the running sum, to a few
bits below the largest of them. A kernel *promotes* the sum to f32 at the end of each *stretch* of
K, at the latest where a scale changes, so each stretch has a loss of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.formats.elements import E4M3, E5M2, ElementFormat
from workbench.formats.tensor_cores import Adder
from workbench.mx.checking.least_bits import least_bit_of_each_row
from workbench.mx.float_scales import by_row
from workbench.mx.operands import Operand
from workbench.mx.tensor import MXTensor

_RANDOM = 1.25
"""Times √T last places of a stretch's size. The worst of 10,000 outputs loses about half of it."""
_DRIFT = 0.4
"""A cut toward zero loses half a last place, on average, of a sum that is still growing."""
_TOGETHER = 0.4
"""Stretches are seldom all unlucky, so those beside the worst count by this share."""
_CHANCE = 2
"""Signs that are out of balance by under so many √T count as random."""
_SLAB_SUMS = 1 << 19
_PLAIN = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}


class _Stretches(NamedTuple):
    """Of one operand, as [..., stretch, row, term]. Zeros fill up the short ones."""

    elements: torch.Tensor
    squares: torch.Tensor
    """A subnormal counts as the least normal number, whose exponent the unit reads in it."""
    signs: torch.Tensor
    reaches: torch.Tensor
    """A row's norm over its least bit."""
    scales: torch.Tensor

    @classmethod
    def of(cls, side: Operand, edges: torch.Tensor) -> "_Stretches":
        scales, width = torch.ones(*side.shape[:-1], 1, dtype=torch.float64), side.shape[-1]
        if isinstance(side, MXTensor):
            if side.scales is not None and side.format.has_float_scales:
                scales, width = by_row(side.scales, side.block, side.shape).double(), side.tile[1]
            elif side.scales is not None:
                worth = torch.tensor(side.format.scale.values, dtype=torch.float64)
                scales, width = worth[side.scales.long()], side.block
            values = replace(side, scales=None, tensor_scale=None).dequantize()
        else:
            values = side.float()
        places = edges[:-1, None] + torch.arange(int(edges.diff().max()))
        places = places.where(places < edges[1:, None], side.shape[-1])
        elements = (
            torch.nn.functional.pad(values, (0, 1))[..., places].transpose(-2, -3).contiguous()
        )
        signs, sizes = elements.sign(), elements.abs()
        squares = (sizes.clamp(min=2.0 ** _in_fp8(side).min_exponent) * signs).square_()
        reaches = (squares.sum(-1).sqrt() / least_bit_of_each_row(sizes.bfloat16())).float()
        scales = scales[..., edges[:-1] // width].mT
        return cls(elements, squares, signs, reaches[..., None], scales[..., None])

    def part(self, index: Any) -> "_Stretches":
        return _Stretches(*(each[index] for each in self))


@dataclass(frozen=True)
class ShortSums:
    """A card's fp8 adder, and how a kernel uses it."""

    adder: Adder
    promote_every: int | None = None

    def length(self, a: Operand, b: Operand) -> int:
        """That of the longest stretch, or 0 if the unit cannot take these operands."""
        elements = [_element_of(side) for side in (a, b)]
        is_fp8 = all(each in (E4M3, E5M2) or (each and each.bits < 8) for each in elements)
        length = min(self._periods(a, b))
        has_fp8 = (E4M3 in elements or E5M2 in elements) and a.shape[-1] > 0
        return length if is_fp8 and has_fp8 and length >= min(16, a.shape[-1]) else 0

    def loss(
        self, a: Operand, b: Operand, groups: torch.Tensor | None, replays: bool
    ) -> torch.Tensor:
        """For each output. A replay of the adder also covers data whose cuts conspire."""
        k = a.shape[-1]
        cuts = {at for period in self._periods(a, b) for at in range(0, k, period)}
        edges, kinds = torch.tensor([*sorted(cuts), k]), (_in_fp8(a), _in_fp8(b))
        left, right, lengths = _Stretches.of(a, edges), _Stretches.of(b, edges), edges.diff()
        losses, step = [], max(1, _SLAB_SUMS // (b.shape[-2] * len(lengths)))
        for rows, matrix in _slabs(a.shape[-2], step, groups):
            pair = left.part((..., rows, slice(None))), right.part(matrix)
            losses.append(self._bound(*pair, lengths[:, None, None]))
            if replays:
                losses[-1] += 2 * self._replayed(*pair, kinds)
        return torch.cat(losses, -2).nan_to_num_(0, 0)

    def _periods(self, a: Operand, b: Operand) -> list[int]:
        widths = [x.tile[1] for x in (a, b) if isinstance(x, MXTensor) and x.scales is not None]
        return [max(1, a.shape[-1]), *widths, *filter(None, [self.promote_every])]

    def _bound(self, a: _Stretches, b: _Stretches, lengths: torch.Tensor) -> torch.Tensor:
        steps, deviations = (lengths / self.adder.group).ceil(), lengths.sqrt()
        may_cut = (a.reaches * b.reaches.mT).ge_(2 << self.adder.result_bits)
        sums, scales = a.elements @ b.elements.mT, (a.scales * b.scales.mT).mul_(may_cut)
        sizes = (a.squares @ b.squares.mT).addcmul_(sums, sums).sqrt_() * scales.abs()
        surplus = (a.signs @ b.signs.mT).abs_().sub_(_CHANCE * deviations).clamp_(min=0)
        drift = (sizes * surplus).sum(-3) + scales.mul_(sums.mul_(steps)).sum(-3).abs() / 2
        sizes *= _RANDOM * deviations + _DRIFT * steps
        random = sizes.amax(-3).lerp(sizes.square_().sum(-3).sqrt(), _TOGETHER)
        return (random + _DRIFT * drift) * 2.0**-self.adder.fraction_bits

    def _replayed(
        self, a: _Stretches, b: _Stretches, kinds: tuple[ElementFormat, ElementFormat]
    ) -> torch.Tensor:
        """What the emulator's model of the adder loses, with the terms in their own order."""
        from workbench.emulator.operations.tensor_cores import Factor, product

        left, right = a.elements.double(), b.elements.double().mT
        exact = left @ right
        first, second = (
            Factor.of(x.float().expand(*exact.shape[:-2], -1, -1).numpy(), str(kind.ir_name))
            for x, kind in zip((left, right), kinds, strict=True)
        )
        added = torch.from_numpy(product(first, second, np.zeros(exact.shape), self.adder))
        return ((added - exact) * a.scales * b.scales.mT).abs().sum(-3)


def _element_of(side: Operand) -> ElementFormat | None:
    return side.format.element if isinstance(side, MXTensor) else _PLAIN.get(side.dtype)


def _in_fp8(side: Operand) -> ElementFormat:
    """E4M3 holds FP4 and FP6."""
    return E5M2 if _element_of(side) == E5M2 else E4M3


def _slabs(rows: int, step: int, groups: torch.Tensor | None) -> Iterator[tuple[slice, Any]]:
    """Some rows of `a`, and the part of `b` that multiplies them."""
    first, counts = (
        0,
        [rows] if groups is None else groups.unique_consecutive(return_counts=True)[1],
    )
    for count in map(int, counts):
        for start in range(first, first + count, step):
            matrix = ... if groups is None else int(groups[first])
            yield slice(start, min(start + step, first + count)), matrix
        first += count
