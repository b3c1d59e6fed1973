"""Which operands can be multiplied, and which rows belong to which group."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import torch

from workbench.arguments import as_integer
from workbench.mx.operands import Operand
from workbench.mx.parts import require_values
from workbench.mx.tensor import MXTensor

MAX_K = 1 << 24
Offsets: TypeAlias = Sequence[int] | torch.Tensor | np.ndarray


def output_shape(a: Operand, b: Operand, *, is_grouped: bool = False) -> tuple[int, ...]:
    """[..., M, N], or an error that says why the two cannot be multiplied."""
    for name, operand in (("a", a), ("b", b)):
        if len(operand.shape) < 2:
            raise ValueError(
                f"{name} has shape {tuple(operand.shape)}; pass a matrix, {name}[None]."
            )
    if a.shape[-1] != b.shape[-1]:
        is_transposed = isinstance(b, torch.Tensor) and b.shape[-2] == a.shape[-1]
        hint = ": b.mT, if b is [K, N]" if is_transposed else ""
        raise ValueError(
            f"a has K = {a.shape[-1]} and b has K = {b.shape[-1]}; pass [M, K] and [N, K]{hint}."
        )
    require_summable(a.shape[-1])
    if isinstance(a, MXTensor) and isinstance(b, MXTensor) and _is_unscaled(a) != _is_unscaled(b):
        name, unscaled = ("b", a) if _is_unscaled(a) else ("a", b)
        one = "1.0" if unscaled.format.has_float_scales else f"byte {unscaled.format.scale.one}"
        raise ValueError(
            f"only {name} has scales; give both sides scales ({one} is 1), or neither."
        )
    if a.device != b.device:
        raise ValueError(f"a is on {a.device} and b on {b.device}; move one with .to(device).")
    if is_grouped:
        if (len(a.shape), len(b.shape)) != (2, 3):
            raise ValueError(
                f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; with offsets, pass [M, K] "
                "and [G, N, K]."
            )
        return a.shape[0], b.shape[1]
    try:
        first, second = a.shape[:-2], b.shape[:-2]
        batch = first if first == second else np.broadcast_shapes(first, second)
        return (*batch, a.shape[-2], b.shape[-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of a, {tuple(a.shape[:-2])}, and of b, {tuple(b.shape[:-2])}, do not "
            "broadcast; make each pair equal, or one of them 1."
        ) from None


def require_summable(k: int) -> None:
    if k > MAX_K:
        raise ValueError(f"K = {k} is past the limit of 2^24; split the sum.")


def group_of_each_row(offsets: Offsets, rows: int, groups: int) -> torch.Tensor:
    """`offsets[g]` is where group g's rows stop."""
    if isinstance(offsets, torch.Tensor):
        require_values("offsets", offsets)
    listed = offsets.tolist() if isinstance(offsets, torch.Tensor | np.ndarray) else offsets
    if not isinstance(listed, Sequence):
        raise TypeError(f"offsets = {offsets!r} is no sequence; pass where each group's rows stop.")
    ends = [as_integer(f"offsets[{group}]", end) for group, end in enumerate(listed)]
    advice = "pass where each group's rows stop: counts.cumsum(0)"
    if len(ends) != groups:
        extra = ", without a leading 0" if len(ends) == groups + 1 else ""
        raise ValueError(
            f"offsets has {len(ends)} entries, but b has {groups} groups; {advice}{extra}."
        )
    counts = [end - start for start, end in pairwise([0, *ends])]
    if (
        group := next((index for index, count in enumerate(counts) if count < 0), None)
    ) is not None:
        raise ValueError(
            f"offsets[{group}] = {ends[group]} lies before its group's start; {advice}."
        )
    if sum(counts) != rows:
        raise ValueError(
            f"offsets ends at {sum(counts)}, but a has {rows} rows; {advice}, and cut off any rows "
            "that belong to no group."
        )
    return torch.from_numpy(np.arange(groups).repeat(counts))


def _is_unscaled(operand: MXTensor) -> bool:
    return operand.scales is None
