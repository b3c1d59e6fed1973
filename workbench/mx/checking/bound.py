"""How far each element of an honest GEMM may lie from the exact one. docs/mxfp4.md derives it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from workbench.arguments import as_integer
from workbench.formats.scales import NAN_SCALE, SCALE_BIAS
from workbench.mx.epilogue import Epilogue
from workbench.mx.matmul import gemm, output_shape
from workbench.mx.tensor import MXTensor
from workbench.tensors import FLOAT_NAMES, empty

_SLAB_ELEMENTS = 1 << 17  # judged at a time, so that the temporaries stay in cache
_MAGNITUDE_BITS = 0x77
_FLOAT64_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Accumulator:
    bits: int
    """Significant bits, the leading one included."""
    roundoff: float
    """The largest relative error of one addition."""
    dtype: torch.dtype
    """Gives its range, and the precision of the epilogue."""

    @classmethod
    def of(cls, accumulator: torch.dtype | int) -> "Accumulator":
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

    a: MXTensor
    b: MXTensor
    epilogue: Epilogue
    accumulator: Accumulator

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return output_shape(self.a, self.b)

    @cached_property
    def sums(self) -> torch.Tensor:
        return gemm(self.a, self.b, out_dtype=torch.float64)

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

    def blind_share(self, dtype: torch.dtype) -> float:
        """The share of the first slab's elements that the sum's error alone could take to zero."""
        part = next(_slabs(self.shape))
        sizes = self.exact(part).to(dtype).abs()
        return float(((sizes > 0) & (sizes <= self._sum_error(part))).double().mean())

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
        k, accumulator, reach = self.a.shape[-1], self.accumulator, self._reach(part)
        a_quanta, b_quanta = self._quanta
        quanta, worst = a_quanta[part] * b_quanta[part], k * accumulator.roundoff
        smallest = torch.finfo(accumulator.dtype).smallest_normal
        flushed = (quanta < smallest).double() * (k * smallest) if self._may_underflow else None
        may_round = quanta.mul_(2.0**accumulator.bits).le_(reach)
        sum_error = may_round.mul_(reach).mul_(worst * (1 + worst))
        if flushed is not None:
            sum_error += flushed

        # Each operand of the epilogue is converted and then used, in any order.
        epilogue = self.epilogue
        roundings = 2 * len(epilogue.factors) + 3 * (epilogue.bias is not None)
        roundings += 5 * (epilogue.c is not None)
        if not roundings:
            return sum_error
        relative = (1 + torch.finfo(accumulator.dtype).eps / 2) ** (roundings + 1) - 1
        # The exact result's own epilogue rounds too.
        relative = max(relative, (roundings + 1) * 2.0**-52)
        reach.add_(sum_error, alpha=1 + 1 / relative)
        return unsigned(epilogue, part).apply(reach).mul_(relative)

    def _reach(self, part: Any) -> torch.Tensor:
        """The largest partial sum of any order: that of all the terms of one sign."""
        return self.sums[part].abs().lerp_(self._magnitudes[part], 0.5)

    def _is_honest_overflow_or_nan(self, found: torch.Tensor, part: Any) -> torch.Tensor:
        wanted, sum_error = self.exact(part), self._sum_error(part)
        honest = found.isnan() & wanted.isnan()
        for edge in (wanted - sum_error, wanted + sum_error):
            honest |= found.isinf() & (found == edge.to(found.dtype))

        sums, magnitudes = self.sums[part], self._magnitudes[part]
        limit = torch.finfo(self.accumulator.dtype).max
        limit /= 1 + self.a.shape[-1] * self.accumulator.roundoff
        up, down = ((magnitudes + sign * sums) / 2 > limit for sign in (1, -1))
        for possible, value in ((up, math.inf), (down, -math.inf), (up & down, math.nan)):
            result = self.epilogue.apply(torch.full_like(sums, value), part)
            honest |= possible & ((found == result) | (found.isnan() & result.isnan()))
        return honest

    @cached_property
    def _unsigned(self) -> tuple[MXTensor, ...]:
        return tuple(
            MXTensor(side.data & _MAGNITUDE_BITS, side.scales, side.block, shape=side.shape)
            for side in (self.a, self.b)
        )

    @cached_property
    def _magnitudes(self) -> torch.Tensor:
        return gemm(*self._unsigned, out_dtype=torch.float64)

    @cached_property
    def _row_quanta(self) -> tuple[torch.Tensor, ...]:
        return tuple(map(_quantum_of_each_row, self._unsigned))

    @cached_property
    def _quanta(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every term of an output is a multiple of the product of these two."""
        a, b = self._row_quanta
        return a[..., :, None].expand(self.shape), b[..., None, :].expand(self.shape)

    @cached_property
    def _may_underflow(self) -> bool:
        a, b = self._row_quanta
        return bool(a.min() * b.min() < torch.finfo(self.accumulator.dtype).smallest_normal)


def mapped(epilogue: Epilogue, change: Callable[[torch.Tensor], torch.Tensor]) -> Epilogue:
    c, bias = (None if each is None else change(each) for each in (epilogue.c, epilogue.bias))
    return replace(epilogue, factors=tuple(map(change, epilogue.factors)), c=c, bias=bias)


def unsigned(epilogue: Epilogue, part: Any = ...) -> Epilogue:
    """The epilogue of `output[part]` on magnitudes: it bounds every value along the way."""
    sizes = mapped(epilogue, lambda operand: operand[part].double().abs())
    return replace(sizes, beta=abs(epilogue.beta), relu=False)


def _quantum_of_each_row(side: MXTensor) -> torch.Tensor:
    """Half the smallest scale among a row's blocks that are not all zero; `side` has no signs."""
    if side.scales is None or side.shape[-1] == 0:
        return torch.full(side.shape[:-1], 0.5, dtype=torch.float64, device="cpu")
    is_zero = side.data.unflatten(-1, (-1, side.block // 2)).amax(-1) == 0
    smallest = side.scales.masked_fill(is_zero, NAN_SCALE).amin(-1)
    return torch.exp2(smallest.double() - SCALE_BIAS - 1)


def _slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Contiguous pieces that cover an array."""
    inner = math.prod(shape[1:])
    rows = max(1, _SLAB_ELEMENTS // max(1, inner))
    for start in range(0, shape[0] if inner else 0, rows):
        for rest in _slabs(shape[1:]) if inner > _SLAB_ELEMENTS else [()]:
            yield (slice(start, start + rows), *rest)
