"""An fp8 GEMM as a card with a short accumulator adds it, and data that is hard on that."""

import numpy as np
import torch

from workbench import mx
from workbench.emulator.operations.tensor_cores import Factor, product
from workbench.triton_support.targets import TARGETS

BLOCKS = {"tile": ((1, 128), (128, 128)), "row": ((1, -1), (1, -1)), "tensor": ((-1, -1), (-1, -1))}


def outlier_first(*shape):
    """Every later term is cut to nothing, or nearly."""
    x = 1 + torch.rand(shape) / 4
    x[..., ::128] = 200
    return x


DATA = {  # for a, and for b
    "normal": (torch.randn, torch.randn),
    "positive": (torch.rand, torch.rand),
    "relu": (lambda *shape: torch.randn(shape).relu(), torch.randn),
    "heavy tails": (lambda *shape: torch.randn(shape) ** 5,) * 2,
    "outlier first": (outlier_first, outlier_first),
}


def operands(data, blocks, m, n, k, format="fp8_e4m3"):
    sides = zip(DATA[data], (m, n), BLOCKS[blocks], strict=True)
    return [mx.quantize(make(rows, k), block, format=format) for make, rows, block in sides]


def on_card(a, b, stretch=None, target="sm_90", order=None):
    """By the emulator's model of the adder. `order` permutes the terms of each stretch."""
    total, stretch = torch.zeros(len(a), len(b)), stretch or a.tile[1]
    elements = [mx.MXTensor(x.data, None, format=x.format).dequantize().numpy() for x in (a, b)]
    kinds = [x.format.element.ir_name for x in (a, b)]
    for at in range(0, a.shape[1], stretch):
        left, right = (x[None, :, at : at + stretch][..., order or slice(None)] for x in elements)
        factors = Factor.of(left, kinds[0]), Factor.of(right.mT, kinds[1])
        sums = product(*factors, np.zeros((1, *total.shape)), TARGETS[target].adders["fp8"])[0]
        rows, cols = (x.scales[torch.arange(len(x)) // x.tile[0], at // x.tile[1]] for x in (a, b))
        total += torch.from_numpy(sums) * rows[:, None] * cols
    return total
