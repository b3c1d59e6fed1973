"""What follows a GEMM's sum, in float64: `activation(factors · sum + beta · c + bias)`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch

from workbench.arguments import require_choice
from workbench.kernels.cpu.gemm_shared.epilogue import Terms
from workbench.tensors import as_tensor

Values: TypeAlias = float | torch.Tensor | np.ndarray


@dataclass(frozen=True)
class Epilogue:
    """Every tensor is on the CPU, and expanded to the output's shape without a copy."""

    factors: tuple[torch.Tensor, ...] = ()
    """Multiplied from left to right, and then into the sum. The first, if any, is alpha."""
    beta: float = 0.0
    c: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    relu: bool = False

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        *,
        alpha: Values = 1,
        beta: float = 0,
        c: Values | None = None,
        bias: Values | None = None,
        row_scale: Values | None = None,
        col_scale: Values | None = None,
        activation: str | None = None,
    ) -> "Epilogue":
        """Check `gemm`'s arguments against an output of `shape`."""
        require_choice("activation", activation, (None, "none", "relu"))
        if type(beta) not in (int, float):
            beta_tensor = _real("beta", beta)
            if beta_tensor.numel() != 1:
                raise ValueError(f"beta has shape {tuple(beta_tensor.shape)}; pass one number.")
            beta = float(beta_tensor)
        if beta != 0 and c is None:
            raise ValueError(f"beta = {beta} has nothing to scale; pass c, or leave beta at 0.")
        scales = [
            _along(name, scale, shape, axis)
            for name, scale, axis in (("row_scale", row_scale, -2), ("col_scale", col_scale, -1))
            if scale is not None
        ]
        is_plain = isinstance(alpha, Real) and alpha == 1 and not scales
        addend = None if c is None else _expanded("c", c, shape)
        return cls(
            factors=() if is_plain else (_expanded("alpha", alpha, shape), *scales),
            beta=float(beta),
            c=addend if beta != 0 else None,
            bias=None if bias is None else _expanded("bias", bias, shape),
            relu=activation == "relu",
        )

    @property
    def is_empty(self) -> bool:
        return not self.factors and self.c is None and self.bias is None and not self.relu

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Epilogue":
        c, bias = (None if each is None else change(each) for each in (self.c, self.bias))
        return replace(self, factors=tuple(map(change, self.factors)), c=c, bias=bias)

    def part(self, index: Any) -> "Epilogue":
        """That of `output[index]`."""
        return self if self.is_empty else self.mapped(lambda each: each[index])

    def times(self, factor: torch.Tensor) -> "Epilogue":
        """With one more factor, which is never alpha: a zero in it does not hide a NaN."""
        earlier = self.factors or (factor.new_ones(()).expand(factor.shape),)
        return replace(self, factors=(*earlier, factor))

    def terms(self) -> Terms:
        """As the fast kernel applies it, to the same bits."""
        addends = ((self.beta, self.c), (1.0, self.bias))
        return Terms(
            factors=[_as_floats(factor) for factor in self.factors],
            addends=[(weight, _as_floats(each)) for weight, each in addends if each is not None],
            relu=self.relu,
        )

    def apply(self, sums: torch.Tensor, part: Any = ...) -> torch.Tensor:
        """Finish, in place, the float64 sums of `output[part]`.

        Each operation is rounded by itself, never fused, so every CPU gives the same bits.
        """
        if self.factors:
            alpha, *others = (_compact(factor[part]) for factor in self.factors)
            product = alpha
            for factor in others:
                product = product * factor
            sums *= product
            if not alpha.all():  # as in BLAS, the product is then not read, even if it is NaN
                sums.masked_fill_(alpha == 0, 0.0)
        if self.c is not None:
            sums += _compact(self.c[part]) * self.beta
        if self.bias is not None:
            sums += _compact(self.bias[part])
        if self.relu:
            sums.masked_fill_(sums <= 0, 0.0)
        return sums


def by_group(name: str, value: Values | None, groups: torch.Tensor, count: int) -> Values | None:
    """A term of shape [G, 1, N] or [G, 1, 1], with a row for each of the output's."""
    if value is None or isinstance(value, Real):
        return value
    tensor = _real(name, value)
    if tensor.ndim == 3 and tensor.shape[:2] == (count, 1):
        return tensor[groups, 0]
    if tensor.ndim == 3 or (tensor.ndim == 2 and len(tensor) not in (1, len(groups))):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, for {len(groups)} rows in {count} groups; "
            f"to give each group its own, pass the shape ({count}, 1, N)."
        )
    return tensor


def round_once(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float64 to `dtype`, to nearest even, with one bit pattern for NaN."""
    if dtype.itemsize > 2:
        return values.to(dtype).nan_to_num(torch.nan, torch.inf, -torch.inf)
    # torch goes through float32, which would round twice. Rounding to odd first undoes that.
    nearest = values.float()
    too_large = (nearest.abs() > values.abs()).int()
    odd = nearest.view(torch.int32) - too_large | (nearest != values)
    rounded = odd.view(torch.float32).to(dtype)
    return rounded.masked_fill_(rounded.isnan(), torch.nan)


def _compact(tensor: torch.Tensor, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """With expanded axes back at size one."""
    return tensor[tuple(slice(None) if each else slice(1) for each in tensor.stride())].to(dtype)


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    exact = torch.float32 if tensor.itemsize <= 2 else torch.float64
    return _compact(tensor, exact).expand(tensor.shape)


def _real(name: str, value: object) -> torch.Tensor:
    if isinstance(value, Real | list | tuple):
        try:
            value = np.array(value, dtype=np.float64)
        except (TypeError, ValueError):
            raise TypeError(f"{name} = {value!r} is not made of numbers; pass a tensor.") from None
    elif not isinstance(value, torch.Tensor | np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a number, a tensor or an array.")
    tensor = as_tensor(name, value)
    if tensor.is_complex():
        raise TypeError(f"{name} has dtype {tensor.dtype}; pass real numbers.")
    return tensor.detach().cpu()


def _expanded(name: str, value: object, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = _real(name, value)
    try:
        return tensor.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to the output's "
            f"{tuple(shape)}; a vector runs along N, so give one along M the shape (M, 1)."
        ) from None


def _along(name: str, value: object, shape: tuple[int, ...], axis: int) -> torch.Tensor:
    tensor = _real(name, value)
    if tensor.ndim > 1 or tensor.numel() not in (1, shape[axis]):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; pass a scalar, or a vector of length "
            f"{'M' if axis == -2 else 'N'} = {shape[axis]}."
        )
    return (tensor.reshape(-1, 1) if axis == -2 else tensor).expand(shape)
