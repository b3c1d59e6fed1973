"""One array of the reference's result, cut into blocks of rows, and what probes show of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from workbench.experiment.gate.noise import Traits
from workbench.experiment.operands import sampled

_ROW = 16  # Trailing axes are merged until a row has this many elements.
_BLOCK = 2**17  # Elements are compared this many at a time, so that temporaries stay in cache.
_JUMP = 2**10  # A sensitivity of this many times the largest element has met a discontinuity.
_SPREAD = 4  # A row whose root mean square exceeds this many medians is ruled by a few elements.
_FILL = 128  # What is this far above an element is a mask's fill, such as -1e9, and no neighbour.
_NOISE_OF_ZERO = 2**-30


class Stated(NamedTuple):
    """The tolerance that the user has given for one output."""

    rtol: float | None = None
    atol: float | None = None


class Changes(NamedTuple):
    """What the probes so far have done to an array, for each unit of noise."""

    elements: list[torch.Tensor]
    """The root of each element's summed squares, by block."""
    sums: list[torch.Tensor]
    """The sums that are tested for bias, by probe."""


@dataclass(frozen=True)
class Sensitivity:
    """How far noise moves an array, as a root mean square over the probes."""

    elements: list[torch.Tensor]
    """There is a tensor for each block."""
    sums: torch.Tensor
    """The same for the sums that are tested for bias. The first column is the whole array's."""
    usual: Sequence[torch.Tensor] = ()
    """What is usual in each row. It is empty if the reference only moves values around."""
    depth: int = 0
    """The most terms that the reference may have added into one number."""
    is_zero: bool = False
    """Whether the array is zero by its structure, as the gradient of a bias before a norm is."""
    has_products: bool = False

    def with_neighbours(self, index: int) -> torch.Tensor:
        """Add the row's usual amount, since a kernel may round what torch does in one operation."""
        own = self.elements[index]
        if not self.usual:
            return own.clone()
        return own + self.usual[index] * (self.usual[index] < _FILL * (own + 1))


class Expected:
    """`before` is the array's earlier value, if it is an input that the reference has written."""

    def __init__(
        self, tensor: torch.Tensor, stated: Stated, before: torch.Tensor | None = None
    ) -> None:
        self.tensor, self.stated, self.width = tensor, stated, 1
        for size in reversed(tensor.shape):
            self.width *= max(size, 1) if self.width < _ROW else 1
        self.blocks = self.cut(tensor)
        self._written = None
        if before is not None and before.shape == tensor.shape:
            pairs = zip(self.blocks, self.cut(before), strict=True)
            self._written = [widened(new) != widened(old) for new, old in pairs]

    def cut(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Cut an array of this shape into 2-D blocks. A very long row is cut into pieces."""
        if not tensor.numel():
            return []
        size = _BLOCK if self.tensor.is_cpu else 128 * _BLOCK
        groups = tensor.reshape(-1, self.width).split(max(size // self.width, 1))
        return [piece for group in groups for piece in group.split(size, 1)]

    def counted(self, index: int, values: torch.Tensor) -> torch.Tensor:
        """Zero a block's values where the reference has left an input as it was."""
        return values if self._written is None else values * self._written[index]

    def row_sums(
        self, index: int, wanted: torch.Tensor, differences: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two sums of each row of `differences`, and the standard error that both have.

        The first takes each in the direction of its element's sign, which shows a wrong scale. The
        second is the plain sum without the part that the first explains, which shows an offset.
        """
        differences, signs = self.counted(index, differences), wanted.sgn().conj()
        scale = (differences * signs).real.sum(1)
        signs = self.counted(index, signs.real)
        leaning = signs.sum(1) / signs.abs().sum(1).clamp_(min=1)
        sums = torch.stack([scale, differences.real.sum(1) - leaning * scale])
        return sums, torch.linalg.vector_norm(differences, dim=1)

    def moved(self, earlier: Changes | None, result: torch.Tensor, amplitude: float) -> Changes:
        """Add one probe's result to what the earlier probes have shown."""
        elements, rows = [], []
        for index, block in enumerate(self.cut(result)):
            wanted = widened(self.blocks[index])
            change = finite((widened(block) - wanted).div_(amplitude))
            rows.append(self.row_sums(index, finite(wanted), change)[0])
            elements.append(
                change.abs().hypot_(earlier.elements[index]) if earlier else change.abs()
            )
        return Changes(
            elements, [*(earlier.sums if earlier else ()), with_total(torch.cat(rows, 1))]
        )

    def sensitivity(self, changes: Changes | None, depth: int, traits: Traits) -> Sensitivity:
        """Sum the probes up. If none has moved the array, each element gets its row's mean size."""
        if changes is None or len(changes.sums) < 2 or not any(x.any() for x in changes.elements):
            means = [sizes.mean(1, keepdim=True).expand_as(sizes) for sizes in self._sizes()]
            return Sensitivity(means, means[0].new_zeros(()), (), depth)
        elements = [x / math.sqrt(len(changes.sums)) for x in changes.elements]
        medians = [_row_medians(x) for x in elements]
        is_zero = self.peak <= _NOISE_OF_ZERO * float(torch.cat(medians).median())
        for block in () if is_zero else elements:
            # The probes for ties deal with a jump, if the reference has a step that explains it.
            most = _JUMP * self.peak
            block.masked_fill_(block > most, 0 if traits.has_steps else most)
        # What all the probes have in common comes from curvature, which rounding is too small for.
        sums = torch.stack(changes.sums).std(0)
        usual = [
            (sizes.norm(dim=1, keepdim=True) / math.sqrt(sizes.shape[1])).clamp_(x, _SPREAD * x)
            for sizes, x in zip(self._sizes(), medians, strict=True)
        ]
        # A row of exact zeros has no size of its own, and a kernel may reach it by cancelling.
        typical = _row_medians(torch.cat(usual).T)
        usual = [x.where(x > 0, typical) for x in usual]
        return Sensitivity(
            elements, sums, usual if traits.depth else (), depth, is_zero, traits.has_products
        )

    @cached_property
    def peak(self) -> float:
        return max((float(sizes.max()) for sizes in self._sizes()), default=0.0)

    @cached_property
    def rms(self) -> float:
        """It is scaled by the peak, so that squares neither overflow nor vanish."""
        shares = (float((sizes / self.peak).norm()) for sizes in self._sizes() if self.peak)
        return self.peak * math.hypot(*shares) / math.sqrt(max(self.tensor.numel(), 1))

    @cached_property
    def one_sidedness(self) -> float:
        """This is 1 if all the elements have one sign, and near 0 if the signs are mixed."""
        sample = finite(widened(sampled(self.tensor)))
        return float(sample.sum().abs() / sample.abs().sum()) if sample.any() else 0.0

    def _sizes(self) -> Iterator[torch.Tensor]:
        return (finite(widened(block).abs()) for block in self.blocks)


def _row_medians(block: torch.Tensor) -> torch.Tensor:
    """Zeros are left out. An odd step samples a long row evenly, even if its elements alternate."""
    sample = block[:, :: block.shape[1] // (4 * _ROW) | 1]
    return finite(sample.where(sample > 0, math.nan).nanmedian(1, keepdim=True).values)


def with_total(rows: torch.Tensor) -> torch.Tensor:
    """Put the sum of all the columns before them."""
    return torch.cat([rows.sum(1, keepdim=True), rows], 1)


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0.0, 0.0, 0.0)
