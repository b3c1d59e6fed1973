"""The exact MXFP4 GEMM against inexact peers: for that notebook and `bench gemm`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from workbench.experiment import Experiment, Results, Variant
from workbench.kernels.cpu import defaults
from workbench.mx import MXTensor, gemm, quantize
from workbench.mx.epilogue import Epilogue
from workbench.mx.matmul import gemm_with
from workbench.notebook_host import Remark, tell_report
from workbench.studies.answers import fastest, runs_at, what_failed
from workbench.studies.sizes import by_size

Shape = Sequence[int]
"""M, N and K."""

BLAS = ("torch f32", "NumPy f32")
TENSILELITE_GAINS = {(1500, 1500, 512): 2.53 / 0.12, (512, 512, 1024): 1.00 / 0.07}
"""Its fast reference over its slow one, as published in ROCm/rocm-libraries pull request 8106."""
HELD_BACK = 0.6
"""A tuned BLAS reaches over three quarters of the f32 ceiling, so one under this share is not."""
_BLOCK = 32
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


def against_blas(
    shapes: Iterable[Shape], name: str = "MXFP4 GEMM", slow_products: int = _SLOW_PRODUCTS
) -> Experiment:
    """Ours starts from packed operands; BLAS gets them decoded. All allocate their output."""

    def too_slow(m: int, n: int, k: int) -> str | None:
        return "takes too long at this size" if m * n * k > slow_products else None

    def decoded(a: MXTensor, b: MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.dequantize(), b.dequantize().T

    def decoded_arrays(a: MXTensor, b: MXTensor) -> tuple[Any, ...]:
        return tuple(operand.numpy() for operand in decoded(a, b))

    def torchao(a: MXTensor, b: MXTensor) -> Any:
        return torchao_decode(a) @ torchao_decode(b).T

    variants = {
        "fast": Variant(gemm, unit="int8"),
        "slow": Variant(partial(gemm, method="slow"), unit="int8", skip=too_slow),
        BLAS[0]: Variant(torch.matmul, prepare=decoded),
        BLAS[1]: Variant(lambda a, b: a @ b, prepare=decoded_arrays),
        "torchao": Variant(torchao, skip=without_torchao()),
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


def faster_blas(results: Results) -> str:
    return fastest(results, BLAS)


def blas_finding(results: Results) -> str:
    """The speedup over the faster BLAS, and the doubt if even that one is far from its ceiling."""
    blas, frame = faster_blas(results), results.frame
    speed = runs_at(results, "fast", blas, f"{blas}, the faster BLAS here")
    finding = f'The exact GEMM, "fast" in the chart, {speed}.'
    if results.ceilings is None:
        return finding
    share = frame.gflops[frame.variant == blas].max() / results.ceilings.gflops["f32"]
    if not share < HELD_BACK:
        return finding
    doubt = f"reaches at best {share:.0%} of the f32 ceiling, so a tuned BLAS would be closer"
    tell_report(results.name, doubts=[Remark(blas, f"held back: it {doubt}")])
    return f"{finding} That flatters us: {blas} {doubt}."


def f32_finding(shares: Mapping[int, float]) -> str:
    return (
        f"An f32 reference misses the exact result in **{shares[8]:.1%}** of its outputs where a "
        f"row's scales spread over 8 powers of two, and in **{shares[12]:.1%}** at 12."
    )


def answer(results: Results, shares: Mapping[int, float], hard: Results) -> str:
    return f"{what_failed(results, hard)}{blas_finding(results)} {f32_finding(shares)}"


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
        # The operands come from the variant, so all three might be zeros.
        return bool(product.any()) and torch.equal(product[rows], gemm(a[rows], b, method="slow"))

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


def f32_wrong_share(spread: int, size: int, k: int) -> float:
    """How many outputs of a decode and an f32 matmul differ from the exact sum, rounded once."""
    a, b = (with_spread(operand, spread) for operand in normal_operands(size, size, k))
    return float((a.dequantize() @ b.dequantize().T != gemm(a, b)).double().mean())


def shape_cases(shapes: Iterable[Shape]) -> list[dict[str, int]]:
    return [{"m": m, "n": n, "k": k} for m, n, k in shapes]


def without_torchao() -> str | None:
    return None if find_spec("torchao") else "needs the `peers` extra"


@cache
def torchao_module(module: str = "mx_tensor") -> Any:
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it logs each GPU extension that it cannot load
    try:
        return import_module(f"torchao.prototype.mx_formats.{module}")
    finally:
        logging.disable(previous)


def torchao_decode(operand: MXTensor) -> Any:
    assert operand.scales is not None
    scales, fp4 = operand.scales.view(torch.float8_e8m0fnu), torch.float4_e2m1fn_x2
    return torchao_module().to_dtype(operand.data, scales, fp4, _BLOCK, torch.float32)
