"""Quantizing and dequantizing beside torchao."""

from typing import Any

import torch

from workbench.experiment import Experiment, Variant
from workbench.formats.blocks import MICROSCALED
from workbench.mx import MXTensor, quantize
from workbench.mx.operands import TORCHAO_ELEMENTS
from workbench.studies.mx_gemm import torchao_decode, torchao_module, without_torchao

_TORCHAO_ELEMENTS = {format: element for element, format in TORCHAO_ELEMENTS.items()}


def quantizing(size: int) -> Experiment:
    """Both must give the very same bytes, in each format."""

    def ours(x: torch.Tensor, format: str) -> tuple[Any, ...]:
        result = quantize(x, format=format)
        return result.scales, result.data

    def torchao(x: torch.Tensor, format: str) -> tuple[Any, ...]:
        if format != "nvfp4":
            return tuple(torchao_module().to_mx(x, _TORCHAO_ELEMENTS[format], 32))
        theirs = torchao_module("nvfp4_tensor")
        gain = theirs.per_tensor_amax_to_scale(x.abs().max())
        return tuple(theirs.nvfp4_quantize(x, per_tensor_scale=gain))

    def same_bytes(output: tuple[torch.Tensor, ...], x: torch.Tensor, format: str) -> bool:
        expected = (ours if without_torchao() else torchao)(x, format)
        pairs = zip(output, expected, strict=True)
        return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)

    return Experiment(
        "quantize",
        cases=[{"size": size, "format": format} for format in MICROSCALED],
        inputs=lambda size, format: (torch.randn(size, size), format),
        variants={"torchao": Variant(torchao, skip=without_torchao()), "ours": ours},
        check=same_bytes,
    )


def dequantizing(size: int) -> Experiment:
    theirs = Variant(torchao_decode, skip=without_torchao())
    return Experiment(
        "dequantize",
        cases=[{"size": size}],
        inputs=lambda size: (quantize(torch.randn(size, size)),),
        variants={"torchao": theirs, "ours": MXTensor.dequantize},
        reference=MXTensor.dequantize if without_torchao() else torchao_decode,
        rtol=0,
        atol=0,
    )
