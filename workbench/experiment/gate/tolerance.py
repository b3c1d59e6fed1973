"""The rule for one array of a result. docs/gate.md states it for users.

Each element is held to a bound of its own. Rounding errors average out and mistakes do not, so the
errors' sum is held to a much tighter bound. That is the test for bias, and it is made of the whole
array and of each row.

An integer or an fp8 value must be the reference's value rounded once. Where the probes show that
the reference is at a tie, any value between the two sides passes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from workbench.experiment.gate.arithmetic import Arithmetic, Rounding, is_discrete
from workbench.experiment.gate.expected import (
    Expected,
    Sensitivity,
    Stated,
    finite,
    widened,
    with_total,
)

_OF_THE_PEAK = 0.75  # Sensitivity counts up to this share of the largest element.
_AGAINST_ONE, _LARGEST_UNIT = 4, 16
_ROW_SENSITIVITY = 8  # Subtracting a rounded logarithm can scale a row by this many roundings.
_CANCELLATIONS = 32  # A sum that cancels may lose this many of the accumulator's eps.
_STANDARD_ERRORS = 4
_JUMP = 8  # A range of this many tolerances is a tie, and no smooth change.

Ties = tuple[torch.Tensor, torch.Tensor]
"""The least and the greatest value that each element took in the probes for ties."""


class Bias(NamedTuple):
    error: float = 0.0
    """The bias over what rounding explains, so 1 is the limit."""
    share: float = 0.0
    """The mean error, as a share of the mean size of the reference's values."""
    is_offset: bool = False
    """Whether the values are shifted one way, rather than scaled."""
    row: int | None = None


class Score(NamedTuple):
    worst: float
    """The worst element's error over its tolerance."""
    abs_error: float
    bias: Bias = Bias()

    @property
    def error(self) -> float:
        return self.bias.error if self.worst <= 1 < self.bias.error else self.worst


class _Block(NamedTuple):
    wanted: torch.Tensor
    sizes: torch.Tensor
    differences: torch.Tensor
    errors: torch.Tensor
    floor: torch.Tensor
    """The part of each tolerance that does not depend on the element's size."""
    worst: float
    distance: float


@dataclass(frozen=True)
class Tolerance:
    """The tolerance for outputs of `dtype`. It is tightest without `sensitivity` and `ties`."""

    expected: Expected
    dtype: torch.dtype
    arithmetic: Arithmetic
    sensitivity: Sensitivity | None = None
    ties: Ties | None = None

    @property
    def is_default(self) -> bool:
        return self.expected.stated == Stated()

    @cached_property
    def codes(self) -> torch.dtype | None:
        """The integer or fp8 type that both sides are rounded to before they are compared."""
        wanted = self.expected.tensor.dtype
        if wanted.is_floating_point and is_discrete(wanted):
            return wanted
        return self.dtype if is_discrete(self.dtype) and not wanted.is_complex else None

    @cached_property
    def rounding(self) -> Rounding:
        wanted = self.expected.tensor.dtype
        return self.arithmetic.rounding(self.dtype, *[wanted] * wanted.is_floating_point)

    def passes(self, found: torch.Tensor) -> bool:
        return self.score(found, stop_at=1).error <= 1

    def would_take(self, spoil: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Return True if the reference passes once it is spoiled. One block mostly settles that."""
        first = self.expected.blocks[0]
        may_pass = self.ties or self._block(0, spoil(first), first, None).worst <= 1
        return bool(may_pass) and self.passes(spoil(self.expected.tensor))

    def score(self, found: torch.Tensor, stop_at: float = math.inf) -> Score:
        """Judge `found`. Stop early once an element's error exceeds `stop_at`."""
        worst = distance = 0.0
        for block in self._blocks(found):
            worst, distance = max(worst, block.worst), max(distance, block.distance)
            if worst > stop_at:
                break
        rounding = self.rounding
        # Without probes, errors this small would pass the test even if all had one sign.
        is_small = self.sensitivity is None and 0 < worst <= rounding.bias / rounding.element
        has_test = self.is_default and (self.codes is None or rounding.is_narrow)
        if worst > 1 or is_small or not (distance and has_test):
            return Score(worst, distance)
        rows = [self._row_sums(*block) for block in enumerate(self._blocks(found))]
        return Score(worst, distance, self._bias(torch.cat(rows, 1)))

    def errors(self, found: torch.Tensor) -> torch.Tensor:
        """Return each element's error over its tolerance."""
        flat = [block.errors.float().reshape(-1) for block in self._blocks(found)]
        return torch.cat(flat).reshape(found.shape)

    def _blocks(self, found: torch.Tensor) -> Iterator[_Block]:
        cut = self.expected.cut
        ties = list(zip(cut(self.ties[0]), cut(self.ties[1]), strict=True)) if self.ties else []
        for index, (given, exact) in enumerate(zip(cut(found), self.expected.blocks, strict=True)):
            yield self._block(index, given.to(exact.device), exact, ties[index] if ties else None)

    def _block(
        self, index: int, given: torch.Tensor, exact: torch.Tensor, ties: Ties | None
    ) -> _Block:
        found, wanted = self._comparable(given), self._comparable(exact)
        differences = found - wanted
        if not any(x.is_floating_point() or x.is_complex() for x in (given, exact)):
            # float64 cannot tell large integers apart.
            differences.masked_fill_((differences == 0) & (given.long() != exact.long()), 1)
        distance = _largest(differences)
        if not math.isfinite(distance):
            agree = (found == wanted) | (found.isnan() & wanted.isnan())
            if given.is_floating_point() and not exact.is_complex():  # It may rightly overflow.
                cast = widened(exact.to(given.dtype))
                agree |= (found.isinf() & (found == cast)) | (found.isnan() & cast.isnan())
            differences = differences.where(differences.isfinite(), math.inf).masked_fill_(agree, 0)
            wanted, distance = finite(wanted), _largest(differences)
        sizes = wanted.abs()
        floor, bound = self._bound(index, sizes)
        errors = differences.abs().div_(bound)
        if ties:
            low, high = map(self._comparable, ties)
            # A jump is measured in the arithmetic that was probed, which is f32 unless stated.
            probed, own = self.arithmetic.rounding(torch.float32), self.rounding
            jump = _JUMP * min(probed.element * probed.eps / (own.element * own.eps), 1) * bound
            is_tied = (low - bound <= found) & (found <= high + bound) & (high - low > jump)
            if self.codes is None:  # A jump is no bias.
                differences = differences.masked_fill(is_tied & (errors > 1), 0)
            errors.masked_fill_(is_tied & (errors > 1), 0)
        if math.isnan(worst := float(errors.max())):  # An exact value has met a bound of 0.
            worst = float(errors.nan_to_num_(0.0, math.inf).max())
        return _Block(wanted, sizes, differences, errors, floor, worst, distance)

    def _comparable(self, values: torch.Tensor) -> torch.Tensor:
        codes = self.codes
        if self.is_default and codes and not is_discrete(values.dtype):
            if codes.is_floating_point:
                top = torch.finfo(codes).max
                values = values.where(values.isinf(), values.clamp(-top, top)).to(codes)
            elif codes is not torch.bool:
                values = values.round()
        return widened(values)

    def _bound(self, index: int, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the floor and the whole tolerance of each element of a block."""
        rounding, sensitivity = self.rounding, self.sensitivity
        relative = rounding.element * rounding.eps
        if not self.is_default:
            rtol, atol = self.expected.stated
            if rtol is None and self.codes:
                relative = 2 * torch.finfo(self.codes).eps if self.codes.is_floating_point else 0.0
            least, relative = (rounding.least, relative) if rtol is None else (0.0, rtol)
            floor = sizes.new_tensor(relative * self.expected.rms + least if atol is None else atol)
            return floor, sizes * relative + floor
        if self.codes:
            zero = sizes.new_zeros(())
            return zero, zero

        # One operation may hide a difference from 1, as GELU's 1 + erf(x) does.
        floor = sizes.amax(1, keepdim=True).clamp_(max=_LARGEST_UNIT)
        floor.mul_(_AGAINST_ONE * rounding.wide_eps).add_(rounding.element * rounding.least)
        if sensitivity is not None:
            floor = floor.add(sensitivity.elements[index], alpha=_CANCELLATIONS * rounding.wide_eps)
        bound = torch.add(floor, sizes, alpha=relative + self._truncation)
        if sensitivity is not None:
            # The kernel gets its inputs exactly, so their being ill-conditioned excuses little.
            most = math.inf if sensitivity.is_zero else _OF_THE_PEAK * self.expected.peak
            excused = sensitivity.with_neighbours(index).clamp_(max=most * rounding.room)
            bound.add_(excused, alpha=relative)
        return floor, bound

    @cached_property
    def _depth(self) -> int:
        return self.sensitivity.depth if self.sensitivity else 0

    @cached_property
    def _product_depth(self) -> int:
        has_products = self.sensitivity is not None and self.sensitivity.has_products
        return self._depth if has_products or not self.arithmetic.is_assumed else 0

    @cached_property
    def _truncation(self) -> float:
        if not (self._product_depth and self.arithmetic.adders):
            return 0.0
        return self.arithmetic.truncation(self._product_depth, self.expected.one_sidedness)

    def _row_sums(self, index: int, block: _Block) -> torch.Tensor:
        """Return each row's two sums of errors, their standard error, its size and its floor."""
        expected = self.expected
        sums, spread = expected.row_sums(index, block.wanted, block.differences)
        terms = (block.sizes, block.floor.expand_as(block.sizes))
        return torch.stack([*sums, spread, *(expected.counted(index, x).sum(1) for x in terms)])

    def _bias(self, rows: torch.Tensor) -> Bias:
        """Hold the sums of the whole array and of each row to what rounding can explain."""
        table, rounding = with_total(rows), self.rounding
        table[2, 0] = torch.linalg.vector_norm(rows[2])
        sums, (spread, sizes, floors) = table[:2], table[2:]
        sizes = sizes.where(sizes > 0, sizes[0] / rows.shape[1])
        moved = torch.zeros_like(sums)
        if self.sensitivity is not None:
            moved += self.sensitivity.sums
            if not self.sensitivity.is_zero:  # Here too, ill-conditioning excuses little.
                moved[1].clamp_(max=rounding.room * sizes.clamp(min=sizes[0] / rows.shape[1]))
                of_rows = max(_ROW_SENSITIVITY / math.sqrt(rows.shape[1]), 1)
                moved[0, 0].clamp_(max=rounding.room * of_rows * sizes[0])
        allowed = rounding.bias * (rounding.eps * moved.hypot(sizes) + floors / rounding.element)
        allowed[:, 1:] *= 2  # A row's elements share the roundings of its sum and its reciprocal.
        allowed += sizes * (rounding.wide_eps * math.sqrt(self._depth))
        cut_off = self._truncation + self.arithmetic.operand_bias(self._product_depth)
        allowed += sizes * cut_off * (sums[0] < 0)
        errors = (sums.abs() / allowed.hypot(_STANDARD_ERRORS * spread)).nan_to_num_(0.0)
        at = 0 if errors[:, 0].max() > 1 else int(errors.amax(0).argmax())
        is_offset = bool(errors[0, at] <= 1)
        row = (at - 1) * self.expected.tensor.numel() // self.expected.width // rows.shape[1]
        share = float(sums[int(is_offset), at] / sizes[at])
        return Bias(float(errors[:, at].max()), share, is_offset, row if at else None)


def _largest(differences: torch.Tensor) -> float:
    low, high = (differences.abs() if differences.is_complex() else differences).aminmax()
    return float(high.maximum(-low))
