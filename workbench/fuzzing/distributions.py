"""Describe an example's array so that more like it can be drawn, at any shape, in a line of code.

Integers are often indices, lengths or offsets. They keep what a kernel may rely on: their range,
their order, and that no two are equal.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch

_FEW_VALUES = 16
_TOO_LARGE = 2**24  # No axis of an example is so long, so such integers are no indices.
_NORMAL_REACH = 2  # A normal sample has values this many deviations out; a uniform one has none.
_ENOUGH = 32  # A smaller sample says nothing of its distribution's shape.


@dataclass(frozen=True)
class Drawn:
    """Floats, bools, or integers that are data. `code` has a place for the shape."""

    code: str
    low: float = 0
    high: float = 0

    def at(self, shape: tuple[int, ...]) -> str:
        return self.code.format(shape)


@dataclass(frozen=True)
class Indices:
    """Integers from `low` to `high`, of which a share may be a negative mark such as -100."""

    kind: Literal["any", "constant", "distinct", "distinct in rows", "positions", "offsets"]
    low: int
    high: int
    is_sorted: bool = False
    mark: int = 0
    marked_share: float = 0

    def at(self, shape: tuple[int, ...], high: int) -> str | None:
        """Return None if no such array exists with values up to `high`."""
        count, width, span = math.prod(shape), shape[-1] if shape else 1, high + 1 - self.low
        if not count or self.kind == "constant":
            return f"torch.full({shape}, {high})" if high >= self.low or not count else None
        if self.kind == "positions":
            code = f"torch.arange({width}).expand({shape}).contiguous()"
            return code if width <= high + 1 else None
        if self.kind == "offsets":
            cuts = f"torch.randperm({high - 1})[:{width - 2}].sort().values + 1"
            code = f"torch.cat([torch.tensor([0]), {cuts}, torch.tensor([{high}])])"
            return code if 2 <= width <= high + 1 else None
        code, needed = {
            "any": (f"torch.randint({span}, {shape})", 1),
            "distinct": (f"torch.randperm({span})[:{count}].reshape({shape})", count),
            "distinct in rows": (
                f"torch.rand({(*shape[:-1], span)}).argsort()[..., :{width}].contiguous()",
                width,
            ),
        }[self.kind]
        code += f".add({self.low})" * bool(self.low) + ".sort().values" * self.is_sorted
        if self.marked_share:
            code += f".masked_fill(torch.rand({shape}) < {self.marked_share:.2g}, {self.mark})"
        return code if span >= needed else None


def fit(values: torch.Tensor) -> Drawn | Indices:
    if values.is_complex():
        return Drawn("torch.randn({}, dtype=torch.complex64)")
    if values.dtype == torch.bool:
        share = float(values.float().mean().nan_to_num(0.5))
        return Drawn(f"torch.rand({{}}).lt({share:.2g})", 0, 1)
    if values.is_floating_point() or not values.numel():
        return _fit_floats(values)
    numbers = values.long()
    low, high = int(numbers.min()), int(numbers.max())
    if values.itemsize == 1 or not 0 <= high < _TOO_LARGE or len(numbers[numbers < 0].unique()) > 1:
        return Drawn(f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {{}})", low, high)
    return _fit_indices(numbers)


def _fit_floats(values: torch.Tensor) -> Drawn:
    wide = values.double().flatten()
    wide = wide[~wide.isnan()]  # An output buffer may hold anything.
    finite, distinct = wide[wide.isfinite()], wide.unique().tolist()
    if not len(finite):
        return Drawn("torch.zeros({})")
    low, high = float(finite.min()), float(finite.max())
    if len(distinct) == 1:
        return Drawn(f"torch.full({{}}, {_number(low, 7)})", low, high)
    if len(distinct) <= min(_FEW_VALUES, len(wide) // 4):
        choices = ", ".join(_number(each, 7) for each in distinct)
        return Drawn(f"torch.tensor([{choices}])[torch.randint({len(distinct)}, {{}})]", low, high)
    mean, deviation = float(finite.mean()), float(finite.std().nan_to_num(0))
    has_tails = len(finite) < _ENOUGH or max(high - mean, mean - low) > _NORMAL_REACH * deviation
    if not (low < 0 < high and has_tails):
        return Drawn(f"torch.empty({{}}).uniform_({_number(low)}, {_number(high)})", low, high)
    noise, code = 3 / math.sqrt(len(finite)), "torch.randn({})"
    code += f".mul({_number(deviation, 2)})" * (abs(deviation - 1) > min(noise, 0.5))
    code += f".add({_number(mean, 2)})" * (abs(mean) > noise * deviation)
    code += f".clamp({_number(low)}, {_number(high)})" * (values.itemsize == 1)
    return Drawn(code, low, high)


def _fit_indices(numbers: torch.Tensor) -> Indices:
    valid = numbers[numbers >= 0]
    low, high = min(int(valid.min()), 1), int(valid.max())
    if is_marked := len(valid) < numbers.numel():
        mark, share = int(numbers.min()), 1 - len(valid) / numbers.numel()
    elif len(valid.unique()) == 1:
        return Indices("constant", low, high)
    elif bool((numbers == torch.arange(numbers.shape[-1])).all()):
        return Indices("positions", 0, high)
    is_sorted = bool((numbers.diff() >= 0).all()) and numbers.shape[-1] > 1
    if is_sorted and numbers.ndim == 1 and numbers[0] == 0 and high >= len(numbers):
        return Indices("offsets", 0, high)
    marks = (mark, share) if is_marked else (0, 0.0)
    if len(valid.unique()) == len(valid):
        return Indices("distinct", low, high, is_sorted, *marks)
    rows = numbers.sort().values
    if (
        numbers.ndim > 1
        and numbers.shape[-1] > 1
        and not (rows.diff() == 0)[rows[..., 1:] >= 0].any()
    ):
        return Indices("distinct in rows", low, high, is_sorted, *marks)
    return Indices("any", low, high, is_sorted, *marks)


def _number(value: float, digits: int = 3) -> str:
    if math.isinf(value):
        return "torch.inf" if value > 0 else "-torch.inf"
    return repr(float(f"{value:.{digits}g}"))
