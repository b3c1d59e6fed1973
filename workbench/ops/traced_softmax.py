"""The softmax as an operator of torch's, for tracers and transforms.

A plain call does without it, since the dispatcher takes longer than a small softmax does.
"""

from typing import Any

import torch

from workbench.ops.softmax import jacobian_product, launch_softmax
from workbench.tracing import is_transformed


@torch.library.custom_op("workbench::softmax", mutates_args=())
def _operator(
    x: torch.Tensor, dim: int, backend: str, vector_bits: int | None, masked_rows: str
) -> torch.Tensor:
    return launch_softmax(x, torch.empty_like(x), dim, backend, vector_bits, masked_rows)


@_operator.register_fake
def _(x: torch.Tensor, *_options: object) -> torch.Tensor:
    return torch.empty_like(x)


class _Differentiable(torch.autograd.Function):
    """`torch.func` and forward mode take their rules from a Function, not from an operator."""

    @staticmethod
    def forward(x: torch.Tensor, *options: Any) -> Any:
        return _operator(x, *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.save_for_forward(output)
        ctx.dim = inputs[1]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _Differentiable.jvp(context, gradients[0]), None, None, None, None

    @staticmethod
    def jvp(context: Any, *tangents: torch.Tensor) -> torch.Tensor:
        """The Jacobian is symmetric, so this is the backward pass too."""
        return jacobian_product(context.saved_tensors[0], tangents[0], context.dim)

    @staticmethod
    def vmap(_info: Any, batch_axes: tuple[Any, ...], *inputs: Any) -> tuple[torch.Tensor, int]:
        x, dim, *options = inputs
        batch = x.movedim(batch_axes[0], 0)
        rows = batch if batch.ndim > 1 else batch[:, None]
        return traced_softmax(rows, dim + 1, *options).view_as(batch), 0


_operator.register_autograd(_Differentiable.backward, setup_context=_Differentiable.setup_context)


def traced_softmax(x: torch.Tensor, *options: Any) -> torch.Tensor:
    """`options` are the operator's, and have been checked."""
    transformed = not torch.compiler.is_dynamo_compiling() and is_transformed()
    function: Any = _Differentiable.apply if transformed else _operator
    result: torch.Tensor = function(x, *options)
    return result
