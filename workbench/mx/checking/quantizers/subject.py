"""A quantized tensor beside the values that it was made from, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from workbench.formats.blocks import BlockFormat
from workbench.formats.elements import ElementFormat
from workbench.mx.float_scales import by_element, largest_in_blocks
from workbench.mx.parts import unpack_nibbles
from workbench.mx.tensor import MXTensor

DIVISION_ERROR = 2.0**-21
"""A GPU divides approximately, and a kernel may multiply by a rounded reciprocal."""
_LEAST_JUDGED_SCALE = 2.0**-108
"""Below it, a flushed subnormal or a reciprocal that overflows can change an element."""

Rounding = Callable[[torch.Tensor], torch.Tensor]
"""To a whole number."""


@dataclass(frozen=True)
class Subject:
    quantized: MXTensor
    x: torch.Tensor
    dtype: torch.dtype
    """The one in which `x` was given."""

    @property
    def format(self) -> BlockFormat:
        return self.quantized.format

    @cached_property
    def codes(self) -> torch.Tensor:
        data = self.quantized.data
        return unpack_nibbles(data) if self.format.element.per_byte == 2 else data

    @cached_property
    def elements(self) -> torch.Tensor:
        return decoded(self.codes, self.format.element)

    @cached_property
    def scales(self) -> torch.Tensor:
        """The table, without the tensor scale."""
        table = self.quantized.scales
        assert table is not None
        if self.format.has_float_scales:
            return table.double()
        return torch.tensor(self.format.scale.values, dtype=torch.float64)[table.long()]

    @cached_property
    def gain(self) -> torch.Tensor:
        scale = self.quantized.tensor_scale
        return self.x.new_ones(()) if scale is None else scale.double()

    @cached_property
    def amax(self) -> torch.Tensor:
        return self.largest(self.x.abs())

    @cached_property
    def values(self) -> torch.Tensor:
        return self.elements * self.spread(self.scales * self.gain)

    def is_judged(self, amax: torch.Tensor) -> torch.Tensor:
        """Whether such a block is finite and not *tiny*, where libraries go their own ways."""
        byte = self.format.scale.element
        least = byte.values[1] if byte else _LEAST_JUDGED_SCALE
        return amax.isfinite() & (amax >= least * self.format.element.largest)

    def largest(self, values: torch.Tensor) -> torch.Tensor:
        return largest_in_blocks(values, self.quantized.block)

    def spread(self, table: torch.Tensor) -> torch.Tensor:
        return by_element(table, self.quantized.block, self.x.shape).expand(self.x.shape)


def decoded(codes: torch.Tensor, element: ElementFormat) -> torch.Tensor:
    table = torch.tensor(element.values, dtype=torch.float64)
    return table[codes.int() & len(table) - 1]


def power_below(values: torch.Tensor) -> torch.Tensor:
    """The largest power of two that is at most each magnitude."""
    return (values.view(torch.int64) & 0x7FF << 52).view(torch.float64)


def last_place(values: torch.Tensor, element: ElementFormat) -> torch.Tensor:
    return power_below(values).clamp(min=2.0**element.min_exponent) * 0.5**element.mantissa_bits


def rounded(
    values: torch.Tensor, element: ElementFormat, rounding: Rounding = torch.round
) -> torch.Tensor:
    """To the element's precision, with no limit on the size."""
    step = last_place(values, element)
    return rounding(values / step) * step
