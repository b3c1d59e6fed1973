"""Softmax by its definition, in float64."""

import torch


def softmax(x: torch.Tensor, dim: int, zero_masked_rows: bool = False) -> torch.Tensor:
    x = x.double()
    if x.numel() == 0:
        return x.clone()
    row_max = x.amax(dim, keepdim=True)
    weights = torch.exp(x - row_max)
    result = weights / weights.sum(dim, keepdim=True)
    return result.masked_fill(row_max == -torch.inf, 0.0) if zero_masked_rows else result
