"""The accuracy that every softmax kernel of ours must reach, against float64 of the same input."""

import numpy as np
import torch

import workbench as wb

RELATIVE_ERROR = {torch.float32: 2e-5, torch.float64: 1e-12}
FLUSH_BELOW = 2.0**-120


def assert_softmax(result, x, dim=-1, *, masked_rows="nan", relative_error=None):
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    result, x = result.detach().cpu().double(), x.detach().cpu()
    expected = torch.softmax(x.double(), dim)
    if masked_rows == "zero":
        expected = expected.masked_fill((x == -torch.inf).all(dim, keepdim=True), 0.0)
    assert torch.equal(result.isnan(), expected.isnan())
    assert (result[(x == -torch.inf) & ~expected.isnan()] == 0).all()

    info = torch.finfo(x.dtype)
    if x.dtype in RELATIVE_ERROR:
        allowed = expected * (relative_error or RELATIVE_ERROR[x.dtype])
    else:
        allowed = torch.exp2(expected.log2().floor()) * info.eps
    allowed = allowed.clamp(min=info.smallest_normal * info.eps)
    flushed = (result == 0) & (expected < FLUSH_BELOW) & (x.dtype != torch.float64)
    bad = ((result - expected).abs() > allowed) & ~flushed
    assert not bad.any(), f"{int(bad.sum())} wrong: {result[bad][:3]} for {expected[bad][:3]}"


def gradient_of(x, g, dim=-1, **options):
    """Our softmax of `x`, and the gradient that it passes back."""
    x = x.detach().requires_grad_()
    y = wb.softmax(x, dim, **options)
    return y.detach(), torch.autograd.grad(y, x, g)[0]


def assert_gradient(found, y, g, dim=-1):
    """Against the definition in long doubles, on the same y: one rounding, and a sum's error."""
    assert (found.shape, found.dtype) == (y.shape, y.dtype)
    info, sums = torch.finfo(y.dtype), torch.finfo(torch.promote_types(y.dtype, torch.float32))
    found, y, g = (x.detach().cpu().double().numpy().astype(np.longdouble) for x in (found, y, g))
    expected = y * g - y * (g * y).sum(dim, keepdims=True)
    allowed = abs(expected) * info.eps + 8 * sums.eps * y * abs(g * y).sum(dim, keepdims=True)
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert not (abs(found - expected) > allowed + info.smallest_normal * info.eps).any()
