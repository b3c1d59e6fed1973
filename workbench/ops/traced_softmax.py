"""The softmax as an operator of torch's, for tracers and transforms.

A plain call does without it, since the dispatcher takes longer than a small softmax does. The
rules belong to the operator, so that they hold in a recorded graph too. `custom_op` would drop
tangents, and an `autograd.Function` would drop the tangents of tangents.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from workbench.ops.softmax import launch_softmax
from workbench.ops.softmax_gradient import jacobian_product

_NAME = "workbench::softmax"
torch.library.define(
    _NAME,
    "(Tensor x, int dim, str backend, int? vector_bits, str masked_rows) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
traced_softmax: Any = torch.ops.workbench.softmax.default
"""Its arguments have been checked."""


def _launch(x: torch.Tensor, *options: Any) -> torch.Tensor:
    return launch_softmax(x, torch.empty_like(x), *options)


def _fake(x: torch.Tensor, *_options: object) -> torch.Tensor:
    return torch.empty_like(x)


def _batched(_info: Any, batch_axes: Any, x: torch.Tensor, dim: int, *options: Any) -> Any:
    batch = x.movedim(batch_axes[0], 0)
    rows = batch if batch.ndim > 1 else batch[:, None]
    return traced_softmax(rows, dim + 1, *options).view_as(batch), 0


def _differentiable(x: torch.Tensor, dim: int, *options: Any) -> Any:
    has_gradient = x.requires_grad and torch.is_grad_enabled()
    has_tangent = forward_ad.unpack_dual(x, level=0).tangent is not None
    if has_tangent or (has_gradient and torch._C._are_functorch_transforms_active()):
        return _with_derivatives(traced_softmax(x.detach(), dim, *options), x, dim)
    if has_gradient:
        return _WithGradient.apply(x, dim, *options)  # type: ignore[no-untyped-call]
    with torch._C._AutoDispatchBelowAutograd():
        return traced_softmax(x, dim, *options)


def _with_derivatives(result: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    """softmax(x + d) in terms of softmax(x), at d = 0: the same values, and every derivative."""
    wide = result.to(torch.promote_types(result.dtype, torch.float32))
    d = torch.where(x.isfinite(), x - x.detach(), 0).to(wide.dtype)
    growth = wide * d.expm1()
    return ((wide + growth) / (1 + growth.sum(dim, keepdim=True))).to(result.dtype)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, dim: int, *options: Any) -> Any:
        result = traced_softmax(x, dim, *options)
        context.save_for_backward(result)
        context.dim = dim
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient = jacobian_product(context.saved_tensors[0], gradients[0], context.dim)
        return gradient, None, None, None, None


torch.library.impl(_NAME, "CompositeExplicitAutograd", torch.compiler.disable(_launch))
torch.library.impl(_NAME, "Autograd", torch.compiler.disable(_differentiable))
torch.library.register_fake(_NAME, _fake)
torch.library.register_vmap(_NAME, _batched)
