"""Bound how far each element of a right GEMM may lie from the exact one.

An element's tolerance is half a last place of the output's dtype, plus the *sum's error*. For one
element, with terms t = a · b:

    H   (Σ|t| + |Σt|) / 2, the sum of all the terms of one sign. No order has a larger partial sum.
    R   The largest sum of consecutive terms, taken at 64 places along K.
    q   The product of the two rows' *least bits*: a power of two that divides all a row's values.
    p   The accumulator's significant bits.
    u   The relative error of one addition: 2^-p, or twice that for an adder that truncates.

If H < 2^p · q, every partial sum is a multiple of q that fits the accumulator, and the error is 0.

Otherwise it is n · u · H · (1 + n · u), with n = min(K, 4 √K + K · (R / H)²). Roundings of random
sign grow with √K. They add up, as a tensor core's truncations do, only as far as the terms share a
sign. Unless both operands are MXFP4, n is 10 more, for the roundings of each term itself. Float
scales are always allowed those 10. If q is below the accumulator's smallest normal number, K times
that number is added, since terms may be flushed to zero. `short_sums` adds what an fp8 adder loses.

An epilogue, or a tensor scale, scales the sum's error by its factors. It may run in any order, so
each of its roundings is allowed at the size of |factors| · H + |beta · c| + |bias|.

NaN is required where the exact result is NaN. Otherwise inf and NaN pass only where the output's
dtype, or some order's partial sum, overflows.

At a large K this bound has room for a small mistake. So `check` also looks for a cause with 16 in
place of 4 √K, which is about what a random order loses, and fails an output that one reproduces.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from workbench.arguments import as_integer
from workbench.formats.blocks import MXFP4
from workbench.mx.checking.least_bits import least_bit_of_each_row, magnitudes, unscaled_values
from workbench.mx.checking.short_sums import ShortSums
from workbench.mx.epilogue import Epilogue
from workbench.mx.matmul import gemm_with, with_tensor_scales
from workbench.mx.operands import Operand
from workbench.mx.shapes import output_shape
from workbench.mx.tensor import MXTensor
from workbench.tensors import FLOAT_NAMES, empty
from workbench.triton_support.targets import find_target

_SLAB_ELEMENTS = 1 << 17  # judged at a time, so that the temporaries stay in cache
_TERM_ROUNDINGS = 10
"""A term may be rounded twice in each operand and once as a product, and Σ|t| is at most 2 H."""
_DEVIATIONS = 4
_F32_BITS = 24
_SLICES = 64  # of K, at whose ends the running sum is taken
_FLOAT64_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Accumulator:
    bits: int
    """Significant bits, the leading one included."""
    roundoff: float
    """The largest relative error of one addition."""
    dtype: torch.dtype
    """This gives the accumulator's range, and the precision of the epilogue."""
    order_share: float = 1.0
    """The share that is allowed of what roundings of random sign make in the worst order."""
    short_sums: ShortSums | None = None
    """The fp8 adder whose sums are promoted into this accumulator."""

    @classmethod
    def of(
        cls,
        accumulator: torch.dtype | int,
        target: str | None = None,
        promote_every: int | None = None,
    ) -> "Accumulator":
        if promote_every is not None:
            promote_every = as_integer("promote_every", promote_every, "pass one such as 128")
            if promote_every < 1:
                raise ValueError(f"promote_every = {promote_every} is below 1; 128 is usual.")
            if target is None:
                raise ValueError(
                    f'promote_every = {promote_every} needs a card; pass target="sm_90" too.'
                )
        if target is None:
            return cls._stated(accumulator)
        adder = find_target(target).adders.get("fp8")
        is_short = adder is not None and adder.result_bits < _F32_BITS - 1
        # A matrix unit's f32 sums are cut toward zero.
        stated = cls._stated(_F32_BITS if accumulator is torch.float32 else accumulator)
        return replace(
            stated, short_sums=ShortSums(adder, promote_every) if adder and is_short else None
        )

    @classmethod
    def _stated(cls, accumulator: torch.dtype | int) -> "Accumulator":
        if isinstance(accumulator, torch.dtype) and accumulator in FLOAT_NAMES:
            roundoff = torch.finfo(accumulator).eps / 2
            return cls(round(-math.log2(roundoff)), roundoff, accumulator)
        advice = (
            "pass torch.float32, float16, bfloat16 or float64, or the number of significant bits "
            "that a truncating one keeps"
        )
        bits = as_integer("accumulator", accumulator, advice)
        if not 2 <= bits <= 53:
            raise ValueError(f"accumulator = {bits} bits is not from 2 to 53; float32 keeps 24.")
        return cls(bits, 2.0 ** (1 - bits), torch.float32)


@dataclass(frozen=True)
class Problem:
    """A GEMM on the CPU, and the accumulator that a kernel claims to have for it."""

    a: Operand
    b: Operand
    terms: Epilogue
    """The epilogue that the caller gave, without the tensor scales."""
    accumulator: Accumulator
    groups: torch.Tensor | None
    """For a grouped GEMM, this holds the index of the matrix of `b` that each row uses."""

    _replays_the_adder = False

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return output_shape(self.a, self.b, is_grouped=self.groups is not None)

    @cached_property
    def epilogue(self) -> Epilogue:
        return with_tensor_scales(self.terms, self.a, self.b, self.groups)

    @cached_property
    def tensor_scales(self) -> torch.Tensor:
        """The product of both operands' tensor scales, for each output."""
        factors = with_tensor_scales(Epilogue(), self.a, self.b, self.groups).factors
        return factors[-1] if factors else torch.ones((), dtype=torch.float64).expand(self.shape)

    @cached_property
    def sums(self) -> torch.Tensor:
        return self._sums_of(self.a, self.b)

    def errors(self, output: torch.Tensor) -> torch.Tensor:
        """Each element's error over its tolerance: 0 for the exact result rounded, 1 at most
        for an honest one, and never NaN."""
        errors = empty(self.shape, torch.float32)
        for part in _slabs(self.shape):
            found, wanted = output[part], self.exact(part)
            rounded = wanted.to(output.dtype)
            if torch.equal(found, rounded):  # usual, and it spares the GEMM of the magnitudes
                errors[part] = 0
                continue
            # Comparing in place gives factors of 0 and 1, much faster than masks are.
            ratio = errors[part]
            ratio.copy_((found - wanted).abs_().div_(self.tolerance(output.dtype, part)))
            if not ratio.mul_(rounded.clone().ne_(found)).max().isfinite():
                honest = (found == rounded) | self._is_honest_overflow_or_nan(found, part)
                ratio.nan_to_num_(math.inf, math.inf).masked_fill_(honest, 0)
        return errors

    def blind_shares(self, dtype: torch.dtype) -> Iterator[float]:
        """Yield the share of each slab's elements at which a sum of zero would pass as well.

        Elements that the sum does not change are not counted, and nor are inf and NaN.
        """
        for part in _slabs(self.shape):
            wanted = self.exact(part)
            blank = self.epilogue.apply(torch.zeros_like(wanted), part).to(dtype)
            counts = (wanted.to(dtype) != blank) & wanted.isfinite()
            if total := int(counts.count_nonzero()):
                is_blind = (wanted - blank).abs() <= self.tolerance(dtype, part)
                yield int((is_blind & counts).count_nonzero()) / total

    def overflows(self, output: torch.Tensor) -> int:
        """How many elements are inf or NaN where the exact result, rounded, is finite."""
        if not output.numel() or all(map(math.isfinite, output.aminmax())):
            return 0
        return int((self.exact().to(output.dtype).isfinite() & ~output.isfinite()).sum())

    def stricter(self) -> "Problem":
        """Return the problem under about the error of adding in a random order.

        An unlucky order can exceed that, so it serves only to find mistakes that can be named.
        """
        share = min(1, _DEVIATIONS / math.sqrt(self.a.shape[-1] + 1))
        return replace(self, accumulator=replace(self.accumulator, order_share=share))

    def with_running_sums(self) -> "Problem":
        """Return the problem under the whole bound, which takes far longer to work out."""
        return _WithRunningSums(self.a, self.b, self.terms, self.accumulator, self.groups)

    def exact(self, part: Any = ...) -> torch.Tensor:
        sums = self.sums[part]
        return sums if self.epilogue.is_empty else self.epilogue.apply(sums.clone(), part)

    def tolerance(self, dtype: torch.dtype, part: Any = ...) -> torch.Tensor:
        sum_error = self._sum_error(part)
        # A power of two needs no rounding, so it counts with the binade below it.
        size = self.exact(part).abs().add_(sum_error).mul_(1 - 2.0**-53)
        info = torch.finfo(dtype)
        size.clamp_(min=info.smallest_normal).view(torch.int64).bitwise_and_(_FLOAT64_EXPONENT)
        return sum_error.add_(size, alpha=info.eps / 2)

    def _sum_error(self, part: Any) -> torch.Tensor:
        """The most that the result can be off before it is rounded to the output's dtype."""
        k, accumulator, partial_sum = self.a.shape[-1], self.accumulator, self._partial_sum(part)
        a_least_bits, b_least_bits = self._least_bits
        growth = self._growth(part, partial_sum)
        least_bits = a_least_bits[part] * b_least_bits[part]
        smallest = torch.finfo(accumulator.dtype).smallest_normal
        flushed = (least_bits < smallest).double() * (k * smallest) if self._may_underflow else None
        may_round = least_bits.mul_(2.0**accumulator.bits).le_(partial_sum)
        sum_error = may_round.mul_(partial_sum).mul_(growth)
        if self._float_scaled:  # Such a scale may be applied in any way, even as a ratio of two.
            least_growth = _TERM_ROUNDINGS * torch.finfo(accumulator.dtype).eps / 2
            sum_error = sum_error.maximum(partial_sum * least_growth)
        if flushed is not None:  # Two scales may be multiplied before their elements come in.
            sum_error += flushed * math.prod(
                side.format.element.largest for side in self._float_scaled
            )
        if self._short_loss is not None:
            sum_error += self._short_loss[part]

        # Each operand of the epilogue is converted and then used, in any order.
        epilogue = self.epilogue
        roundings = 2 * len(epilogue.factors) + 3 * (epilogue.bias is not None)
        roundings += 5 * (epilogue.c is not None)
        if not roundings:
            return sum_error
        relative = (1 + torch.finfo(accumulator.dtype).eps / 2) ** (roundings + 1) - 1
        # The exact result's own epilogue rounds too.
        relative = max(relative, (roundings + 1) * 2.0**-52)
        partial_sum.add_(sum_error, alpha=1 + 1 / relative)
        # An infinite term settles the result, as relu(-inf) does, and leaves nothing to round.
        return unsigned(epilogue, part).apply(partial_sum).mul_(relative).nan_to_num_(0, 0)

    def _growth(self, part: Any, partial_sum: torch.Tensor) -> torch.Tensor:
        """The sum's error as a share of its largest partial sum: n u (1 + n u) for n roundings.

        Roundings of random sign count as √K. They add up only as far as the terms share a sign.
        """
        k, roundoff = self.a.shape[-1], self.accumulator.roundoff
        is_mxfp4 = all(getattr(side, "format", None) == MXFP4 for side in (self.a, self.b))
        of_terms = 0 if is_mxfp4 else _TERM_ROUNDINGS
        random = _DEVIATIONS * math.sqrt(k) * self.accumulator.order_share
        agreement = self._largest_run(part).div_(partial_sum).nan_to_num_(1, 1)
        least = agreement.new_tensor((of_terms + random) * roundoff)
        growth = torch.addcmul(least, agreement, agreement, value=k * roundoff, out=agreement)
        return growth.clamp_(max=(of_terms + k) * roundoff).addcmul_(growth, growth)

    def _partial_sum(self, part: Any) -> torch.Tensor:
        """The largest partial sum of any order: that of all the terms of one sign."""
        return self.sums[part].abs().lerp_(self._magnitudes[part], 0.5)

    def _largest_run(self, part: Any) -> torch.Tensor:
        """The largest sum of consecutive terms is at least the whole sum, which is at hand."""
        return self.sums[part].abs()

    def _is_honest_overflow_or_nan(self, found: torch.Tensor, part: Any) -> torch.Tensor:
        wanted, sum_error = self.exact(part), self._sum_error(part)
        honest = found.isnan() & wanted.isnan()
        for edge in (wanted - sum_error, wanted + sum_error):
            honest |= found.isinf() & (found == edge.to(found.dtype))

        sums, sizes = self.sums[part], self._magnitudes[part]
        limit = torch.finfo(self.accumulator.dtype).max
        limit /= 1 + self.a.shape[-1] * self.accumulator.roundoff
        # The values count: without its tensor scale, any NVFP4 sum would overflow float16.
        gain = self.tensor_scales[part].abs()
        up, down = (gain * (sizes + sign * sums) / 2 > limit for sign in (1, -1))
        for possible, value in ((up, math.inf), (down, -math.inf), (up & down, math.nan)):
            result = self.epilogue.apply(torch.full_like(sums, value), part)
            honest |= possible & ((found == result) | (found.isnan() & result.isnan()))
        return honest

    def _sums_of(self, a: Operand, b: Operand) -> torch.Tensor:
        return gemm_with(a, b, Epilogue(), torch.float64, "fast", groups=self.groups)

    @cached_property
    def _float_scaled(self) -> list[MXTensor]:
        sides = (side for side in (self.a, self.b) if isinstance(side, MXTensor))
        return [side for side in sides if side.format.has_float_scales and side.scales is not None]

    @cached_property
    def _short_loss(self) -> torch.Tensor | None:
        short = self.accumulator.short_sums
        if short is None or not short.length(self.a, self.b):
            return None
        return short.loss(self.a, self.b, self.groups, self._replays_the_adder)

    @cached_property
    def _unsigned(self) -> tuple[Operand, ...]:
        return magnitudes(self.a), magnitudes(self.b)

    @cached_property
    def _magnitudes(self) -> torch.Tensor:
        return self._sums_of(*self._unsigned)

    @cached_property
    def _row_least_bits(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(least_bit_of_each_row, self._unsigned))

    @cached_property
    def _least_bits(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every term of an output is a multiple of the product of these two."""
        a, b = self._row_least_bits
        b = b[..., None, :] if self.groups is None else b[self.groups]
        return a[..., :, None].expand(self.shape), b.expand(self.shape)

    @cached_property
    def _may_underflow(self) -> bool:
        a, b = self._row_least_bits
        return bool(a.min() * b.min() < torch.finfo(self.accumulator.dtype).smallest_normal)


class _WithRunningSums(Problem):
    _replays_the_adder = True

    def _largest_run(self, part: Any) -> torch.Tensor:
        return self._ranges[part].clone()

    @cached_property
    def _ranges(self) -> torch.Tensor:
        """How far apart the highest and the lowest value of each running sum lie."""
        total, low, high = torch.zeros((3, *self.shape), dtype=torch.float64)
        slices = (unscaled_values(side).chunk(_SLICES, -1) for side in (self.a, self.b))
        for a, b in zip(*slices, strict=True):
            if self.groups is None:
                total += a @ b.mT
            else:
                rows = a.split(self.groups.bincount(minlength=len(b)).tolist())
                total += torch.cat([x @ y.T for x, y in zip(rows, b, strict=True)])
            low, high = low.minimum(total), high.maximum(total)
        return torch.sub(high, low)


def unsigned(epilogue: Epilogue, part: Any = ...) -> Epilogue:
    """The epilogue of `output[part]` on magnitudes: it bounds every value along the way."""
    sizes = epilogue.mapped(lambda operand: operand[part].double().abs())
    return replace(sizes, beta=abs(epilogue.beta), relu=False)


def _slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Contiguous pieces that cover an array."""
    inner = math.prod(shape[1:])
    rows = max(1, _SLAB_ELEMENTS // max(1, inner))
    for start in range(0, shape[0] if inner else 0, rows):
        for rest in _slabs(shape[1:]) if inner > _SLAB_ELEMENTS else [()]:
            yield (slice(start, start + rows), *rest)
