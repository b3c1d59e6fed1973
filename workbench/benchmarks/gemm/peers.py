"""The exact MXFP4 GEMM against narrow products, and with an epilogue."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import pandas as pd
import torch

from workbench.experiment import Experiment, Results, Variant
from workbench.kernels.cpu.simd import BEST_ISA
from workbench.machine import Ceilings
from workbench.mx import MXTensor, gemm
from workbench.studies.mx_gemm import Shape, normal_operands, shape_cases
from workbench.studies.onnx_session import bound_session, run_session, without_onnx_runtime

INT8, BF16, INT4 = "torch int8", "torch bf16", "MatMulNBits"
_INT8_SCALE = 16  # It makes bytes of quantized normal data.
_MOST_ERROR = 0.02  # of the norm: bf16 rounds its output, and MatMulNBits quantizes A to int8


def against_narrow(shapes: Iterable[Shape], name: str) -> Experiment:
    """The peers get their operands converted, and `MatMulNBits` its weights packed, untimed."""

    def operands(m: int, n: int, k: int) -> tuple[MXTensor, MXTensor]:
        a, b = normal_operands(m, n, k)
        codes = torch.stack([b.data & 15, b.data >> 4])
        low, high = codes & 8 | (codes & 7).clamp(max=5)  # Twice 4 or 6 is not an int4.
        return a, MXTensor(low | high << 4, b.scales)

    def as_int8(*sides: MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = ((side.dequantize() * _INT8_SCALE).round().to(torch.int8) for side in sides)
        return a, b.T

    def as_bf16(a: MXTensor, b: MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.dequantize(torch.bfloat16), b.dequantize(torch.bfloat16).T

    def is_close(output: torch.Tensor, a: MXTensor, b: MXTensor) -> bool:
        product = output.double() / (1 if output.is_floating_point() else _INT8_SCALE**2)
        exact = a.dequantize(torch.float64) @ b.dequantize(torch.float64).T
        return bool((product - exact).norm() <= _MOST_ERROR * exact.norm())

    no_onednn = None if BEST_ISA.name == "avx512_vnni" else "torch's is slow without AVX-512 VNNI"
    no_bf16 = None if BEST_ISA.name.startswith("avx512") else "torch's is slow without AVX-512"
    return Experiment(
        name,
        cases=shape_cases(shapes),
        inputs=operands,
        variants={
            "fast": Variant(gemm, unit="int8"),
            INT8: Variant(torch._int_mm, prepare=as_int8, unit="int8", skip=no_onednn),
            BF16: Variant(
                torch.matmul, prepare=as_bf16, skip=lambda m: no_bf16 if m > 16 else None
            ),
            INT4: Variant(run_session, prepare=_int4, unit="int8", skip=without_onnx_runtime()),
        },
        check=is_close,
        flops=lambda m, n, k: 2 * m * n * k,
    )


def _int4(a: MXTensor, b: MXTensor) -> tuple[Any, ...]:
    assert b.scales is not None
    (m, k), n = a.shape, b.shape[0]
    nibbles = (2 * MXTensor(b.data, None).dequantize() + 8).to(torch.uint8).view(n, -1, b.block)
    weights = {
        "b": (nibbles[..., ::2] | nibbles[..., 1::2] << 4).numpy(),
        "scales": torch.exp2(b.scales.float() - 128).numpy(),
    }
    sizes = {"K": k, "N": n, "bits": 4, "block_size": b.block, "accuracy_level": 4}
    x, out = a.dequantize(), torch.empty(m, n)
    return bound_session("MatMulNBits", x, out, weights, "com.microsoft", **sizes)


def with_epilogue(shapes: Iterable[Shape]) -> Experiment:
    """Each variant says which it is, and must give the bits of float64 passes."""

    def operands(m: int, n: int, k: int) -> tuple[Any, ...]:
        return *normal_operands(m, n, k), torch.rand(m), torch.rand(n), torch.randn(n)

    def run(a: MXTensor, b: MXTensor, *terms: torch.Tensor, fused: bool) -> tuple[Any, ...]:
        if not fused:
            return gemm(a, b), fused
        rows, cols, bias = terms
        return gemm(a, b, row_scale=rows, col_scale=cols, bias=bias, activation="relu"), fused

    def same_bits(output: tuple[Any, ...], a: MXTensor, b: MXTensor, *terms: torch.Tensor) -> bool:
        (product, fused), (rows, cols, bias) = output, (term.double() for term in terms)
        exact = a.dequantize(torch.float64) @ b.dequantize(torch.float64).T
        expected = (rows[:, None] * cols * exact + bias).relu() if fused else exact
        return torch.equal(product, expected.float())

    return Experiment(
        "epilogue",
        cases=shape_cases(shapes),
        inputs=operands,
        variants={"plain": partial(run, fused=False), "fused": partial(run, fused=True)},
        check=same_bits,
    )


def shares(results: Results, ceilings: Ceilings, units: dict[str, str]) -> pd.DataFrame:
    """Each variant's share of its unit's ceiling, a row for each shape."""
    frame = results.frame[results.frame.variant.isin(units)].dropna(subset="seconds")
    peaks = frame.variant.map(units).map(ceilings.gflops) * 1e9
    frame = frame.assign(share=2 * frame.m * frame.n * frame.k / frame.seconds / peaks)
    return frame.pivot_table("share", ["m", "n", "k"], "variant", sort=False)
