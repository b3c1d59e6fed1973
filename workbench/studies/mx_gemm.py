"""The exact MXFP4 GEMM and its codec against inexact peers: for that notebook and `bench gemm`."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from workbench.experiment import Experiment, Results, Variant
from workbench.formats.blocks import FORMATS
from workbench.kernels.cpu import defaults
from workbench.mx import MXTensor, gemm, quantize
from workbench.mx.epilogue import Epilogue
from workbench.mx.matmul import gemm_with
from workbench.mx.operands import TORCHAO_ELEMENTS
from workbench.studies.findings import speedups
from workbench.studies.sizes import by_size

Shape = Sequence[int]
"""M, N and K."""

BLAS = ("torch f32", "NumPy f32")
TENSILELITE_GAINS = {(1500, 1500, 512): 2.53 / 0.12, (512, 512, 1024): 1.00 / 0.07}
"""Its fast reference over its slow one, as published in ROCm/rocm-libraries pull request 8106."""
_BLOCK = 32
_TORCHAO_ELEMENTS = {format: element for element, format in TORCHAO_ELEMENTS.items()}
_SLOW_PRODUCTS = 1500 * 1500 * 512
_UNFOLDED = replace(
    defaults.GEMM_MXFP4,
    narrowest_accumulator="int32",
    tile_rows=4,
    tile_registers=2,
    shifted_rows=4,
    chunk_subgroups=32,
)


def notebook_shapes(size: str) -> list[Shape]:
    usual: list[Shape] = [*TENSILELITE_GAINS, (16, 4096, 4096)]
    return by_size(size, [(32, 32, 256)], usual, [*usual, (1, 4096, 4096), (2048, 2048, 2048)])


def normal_operands(m: int, n: int, k: int) -> tuple[MXTensor, MXTensor]:
    return quantize(torch.randn(m, k)), quantize(torch.randn(n, k))


def with_spread(operand: MXTensor, spread: int) -> MXTensor:
    """The same codes, under scales drawn evenly from `spread + 1` neighbouring bytes."""
    lowest, shape = 127 - spread // 2, (*operand.shape[:-1], operand.shape[-1] // _BLOCK)
    scales = torch.randint(lowest, lowest + spread + 1, shape, dtype=torch.uint8)
    return MXTensor(operand.data, scales)


def against_blas(shapes: Iterable[Shape], name: str = "MXFP4 GEMM") -> Experiment:
    """Ours starts from packed operands; BLAS gets them decoded. All allocate their output."""

    def too_slow(m: int, n: int, k: int) -> str | None:
        return "takes too long at this size" if m * n * k > _SLOW_PRODUCTS else None

    def decoded(a: MXTensor, b: MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.dequantize(), b.dequantize().T

    def decoded_arrays(a: MXTensor, b: MXTensor) -> tuple[Any, ...]:
        return tuple(operand.numpy() for operand in decoded(a, b))

    def torchao(a: MXTensor, b: MXTensor) -> Any:
        return _torchao_decode(a) @ _torchao_decode(b).T

    variants = {
        "fast": Variant(gemm, unit="int8"),
        "slow": Variant(partial(gemm, method="slow"), unit="int8", skip=too_slow),
        BLAS[0]: Variant(torch.matmul, prepare=decoded),
        BLAS[1]: Variant(lambda a, b: a @ b, prepare=decoded_arrays),
        "torchao": Variant(torchao, skip=_without_torchao()),
    }
    return Experiment(
        name,
        cases=shape_cases(shapes),
        inputs=normal_operands,
        variants=variants,
        # On normal data float64 adds exactly, so this oracle shares nothing with `gemm`.
        reference=lambda a, b: a.dequantize(torch.float64) @ b.dequantize(torch.float64).T,
        flops=lambda m, n, k: 2 * m * n * k,
    )


def over_best_blas(results: Results, peers: Sequence[str] = BLAS) -> list[float]:
    """For each case, the fast path's speedup over whichever BLAS was faster."""
    ratios = (speedups(results, "fast", peer) for peer in peers)
    return [min(pair) for pair in zip(*ratios, strict=False)]


def hard_data(shapes: Iterable[Shape]) -> Experiment:
    """One kernel on four kinds of operands. Each variant returns its own for the gate.

    "unfolded" is normal data in the general int32 loop, which any spread of 8 needs.
    """

    def with_zero_blocks(operand: MXTensor) -> MXTensor:
        values = operand.dequantize().view(-1, _BLOCK)
        return quantize((values * (torch.rand(len(values), 1) > 0.25)).view(operand.shape))

    def unfolded(a: MXTensor, b: MXTensor) -> torch.Tensor:
        return gemm_with(a, b, Epilogue(), torch.float32, "fast", _UNFOLDED)

    def variant(change: Any, multiply: Any = gemm) -> Variant:
        return Variant(
            lambda a, b: (multiply(a, b), a, b),
            prepare=lambda a, b: (change(a), change(b)),
            unit="int8",
        )

    def is_exact(output: tuple[torch.Tensor, MXTensor, MXTensor], *_: MXTensor) -> bool:
        product, a, b = output
        rows = torch.randperm(len(product))[:16]
        return torch.equal(product[rows], gemm(a[rows], b, method="slow"))

    changes = {
        "normal": lambda operand: operand,
        "spread of 8": partial(with_spread, spread=8),
        "zero blocks": with_zero_blocks,
        "whole range": partial(with_spread, spread=254),
    }
    return Experiment(
        "hard data",
        cases=shape_cases(shapes),
        inputs=normal_operands,
        variants={
            **{name: variant(change) for name, change in changes.items()},
            "unfolded": variant(changes["normal"], unfolded),
        },
        check=is_exact,
        flops=lambda m, n, k: 2 * m * n * k,
        bytes=lambda m, n, k: (m + n) * k * 17 // _BLOCK + 4 * m * n,
    )


def quantizing(size: int) -> Experiment:
    """Both must give the very same bytes, in each format."""

    def ours(x: torch.Tensor, format: str) -> tuple[Any, ...]:
        result = quantize(x, format=format)
        return result.scales, result.data

    def torchao(x: torch.Tensor, format: str) -> tuple[Any, ...]:
        if format != "nvfp4":
            return tuple(_torchao().to_mx(x, _TORCHAO_ELEMENTS[format], _BLOCK))
        theirs = _torchao("nvfp4_tensor")
        gain = theirs.per_tensor_amax_to_scale(x.abs().max())
        return tuple(theirs.nvfp4_quantize(x, per_tensor_scale=gain))

    def same_bytes(output: tuple[torch.Tensor, ...], x: torch.Tensor, format: str) -> bool:
        expected = (ours if _without_torchao() else torchao)(x, format)
        pairs = zip(output, expected, strict=True)
        return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)

    return Experiment(
        "quantize",
        cases=[{"size": size, "format": format} for format in FORMATS],
        inputs=lambda size, format: (torch.randn(size, size), format),
        variants={"torchao": Variant(torchao, skip=_without_torchao()), "ours": ours},
        check=same_bytes,
    )


def dequantizing(size: int) -> Experiment:
    theirs = Variant(_torchao_decode, skip=_without_torchao())
    return Experiment(
        "dequantize",
        cases=[{"size": size}],
        inputs=lambda size: (quantize(torch.randn(size, size)),),
        variants={"torchao": theirs, "ours": MXTensor.dequantize},
        reference=MXTensor.dequantize if _without_torchao() else _torchao_decode,
        rtol=0,
        atol=0,
    )


def f32_wrong_share(spread: int, size: int, k: int) -> float:
    """How many outputs of a decode and an f32 matmul differ from the exact sum, rounded once."""
    a, b = (with_spread(operand, spread) for operand in normal_operands(size, size, k))
    return float((a.dequantize() @ b.dequantize().T != gemm(a, b)).double().mean())


def shape_cases(shapes: Iterable[Shape]) -> list[dict[str, int]]:
    return [{"m": m, "n": n, "k": k} for m, n, k in shapes]


def _without_torchao() -> str | None:
    return None if find_spec("torchao") else "needs the `peers` extra"


@cache
def _torchao(module: str = "mx_tensor") -> Any:
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it logs each GPU extension that it cannot load
    try:
        return import_module(f"torchao.prototype.mx_formats.{module}")
    finally:
        logging.disable(previous)


def _torchao_decode(operand: MXTensor) -> Any:
    assert operand.scales is not None
    scales, fp4 = operand.scales.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2
    return _torchao().to_dtype(operand.data, scales, fp4, _BLOCK, torch.float32)
