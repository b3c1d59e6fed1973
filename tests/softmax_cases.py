"""The accuracy that every softmax kernel of ours must reach, against float64 of the same input."""

import torch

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
