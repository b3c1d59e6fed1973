"""The backward pass of `softmax`: one fused kernel where it can be, and else torch's operators."""

import torch

from workbench.ops.numba_softmax import numba_backward
from workbench.tensors import new_like
from workbench.tracing import is_traced


def softmax_gradient(y: torch.Tensor, g: torch.Tensor, dim: int, backend: str) -> torch.Tensor:
    """The gradient of x, given `y`, its softmax by `backend`, and `g`, the gradient of `y`."""
    if backend == "reference" or not _can_fuse(y, g, dim):
        return jacobian_product(y, g, dim)
    gradient = new_like(y)  # No view: autograd forbids changing one in place.
    y, g = (each.resolve_neg().movedim(dim, -1).contiguous() for each in (y, g))
    out = gradient.movedim(dim, -1)
    if backend == "numba":
        numba_backward(y, g, out)
    else:
        from workbench.ops.triton_softmax import triton_backward

        triton_backward(y, g, out)
    return gradient


def jacobian_product(result: torch.Tensor, vector: torch.Tensor, dim: int) -> torch.Tensor:
    """The Jacobian of the softmax that gave `result`, times `vector`."""
    wide = result.to(torch.promote_types(result.dtype, torch.float32))
    products = vector * wide
    return (products - wide * products.sum(dim, keepdim=True)).to(result.dtype)


def _can_fuse(y: torch.Tensor, g: torch.Tensor, dim: int) -> bool:
    """A kernel on raw pointers leaves no graph for a second derivative, and needs real memory."""
    needs_graph = torch.is_grad_enabled() and (y.requires_grad or g.requires_grad)
    if is_traced() or needs_graph or not (_has_memory(y) and _has_memory(g)):
        return False
    is_alike = (g.shape, g.dtype, g.device) == (y.shape, y.dtype, y.device)
    return is_alike and y.ndim > 0 and y.numel() > 0 and y.movedim(dim, -1).is_contiguous()


def _has_memory(x: torch.Tensor) -> bool:
    """Sparse, batched and symbolic zero gradients have none."""
    is_dense = type(x) is torch.Tensor and x.layout is torch.strided
    return is_dense and torch._C._has_storage(x) and (x.is_meta or x.data_ptr() != 0)
