"""The exact GEMM on the other formats, mixed and grouped."""

import math
import multiprocessing
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from workbench.benchmarks.peak_memory import peak_bytes, restart_peak, unmap_when_freed
from workbench.experiment import Experiment, Variant
from workbench.formats.blocks import FORMATS
from workbench.mx import MXTensor, gemm, quantize
from workbench.mx.operands import Operand
from workbench.studies.mx_gemm import Shape, shape_cases

Pair = tuple[str, str]
"""Each is a block format, or the name of a plain tensor's dtype."""

NVFP4 = [("nvfp4", "nvfp4")]
WIDER = [
    *((name, name) for name in ("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2")),
    *(("bfloat16", "mxfp4"), ("bfloat16", "nvfp4"), ("float16", "mxfp4"), ("mxfp8_e4m3", "mxfp4")),
]
FLOAT_SCALED = [
    *((name, name) for name in ("fp8_e4m3", "fp8_e5m2", "int8")),
    ("bfloat16", "fp8_e4m3"),
]
GROUPED = [("bfloat16", "mxfp4"), ("mxfp4", "mxfp4"), *NVFP4, FLOAT_SCALED[0]]
GROUPS = 32
BLAS = ("torch", "NumPy")
ONE_MATRIX, ALL_WEIGHTS = "one matrix", "all the weights"
_CHECKED_ROWS = 4


def against_blas(
    name: str, pairs: Iterable[Pair], shapes: Sequence[Shape], dtype: torch.dtype
) -> Experiment:
    """Our time includes decoding; BLAS gets its operands decoded. All write a new `dtype`."""

    def decoded(a: Operand, b: Operand) -> tuple[torch.Tensor, torch.Tensor]:
        return _values(a, dtype), _values(b, dtype).T

    def as_arrays(a: Operand, b: Operand) -> tuple[Any, ...]:
        return tuple(operand.numpy() for operand in decoded(a, b))

    return Experiment(
        name,
        cases=_cases(pairs, shapes),
        inputs=_operands,
        variants={
            "fast": partial(gemm, out_dtype=dtype),
            BLAS[0]: Variant(torch.matmul, prepare=decoded),
            BLAS[1]: Variant(lambda a, b: a @ b, prepare=as_arrays),
        },
        reference=lambda a, b: _values(a) @ _values(b).T,
        flops=lambda m, n, k: 2 * m * n * k,
    )


def grouped(pairs: Iterable[Pair], shapes: Sequence[Shape]) -> Experiment:
    """Ragged groups beside two single products with as many multiplications.

    `ONE_MATRIX` is M × N, so it reads one group's weights. `ALL_WEIGHTS` is M/G × G·N, and reads
    as many bytes as the groups do. Each variant returns its operands too, for the gate.
    """

    def operands(a: str, b: str, m: int, n: int, k: int) -> tuple[Any, ...]:
        cuts = torch.randint(0, m + 1, (GROUPS - 1,)).sort().values
        weights = torch.empty(GROUPS, n, k, dtype=torch.bfloat16).normal_()
        return _operand(a, torch.randn(m, k)), quantize(weights, format=b), [*cuts.tolist(), m]

    def run(a: Operand, b: MXTensor, ends: list[int] | None = None) -> tuple[Any, ...]:
        return gemm(a, b, offsets=ends), a, b, ends

    def stacked(a: Operand, b: MXTensor, _: list[int]) -> tuple[Operand, MXTensor]:
        assert b.scales is not None
        parts = b.data.flatten(0, 1), b.scales.flatten(0, 1)
        return a[: len(a) // GROUPS], MXTensor(*parts, format=b.format, tensor_scale=b.tensor_scale)

    def is_close(output: tuple[Any, ...], *_: object) -> bool:
        product, a, b, ends = output
        for row in torch.randperm(len(product))[:_CHECKED_ROWS].tolist():
            weights = b if ends is None else b[sum(end <= row for end in ends)]
            cols = torch.randperm(len(weights))[:256]
            exact = _values(weights[cols]) @ _values(a[row])
            if not torch.allclose(product[row, cols].double(), exact, rtol=2.0**-23, atol=1e-9):
                return False
        return bool(product.any())  # The operands come from the variant, and might be zeros too.

    return Experiment(
        "groups",
        cases=_cases(pairs, shapes),
        inputs=operands,
        variants={
            "grouped": run,
            ONE_MATRIX: Variant(run, prepare=lambda a, b, _: (a, b[0])),
            ALL_WEIGHTS: Variant(run, prepare=stacked),
        },
        check=is_close,
        flops=lambda m, n, k: 2 * m * n * k,
    )


def working_bytes(pairs: Iterable[Pair], shapes: Sequence[Shape]) -> float:
    """The most by which a product raises the peak memory, less its output, for each element of
    its operands."""
    if sys.platform != "linux":
        return math.nan
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), unmap_when_freed) as worker:
        return max(worker.map(_working_bytes, _cases(pairs, shapes)))


def _working_bytes(case: dict[str, Any]) -> float:
    a, b = _operands(**case)
    gemm(a, b)  # It compiles, or loads the kernel.
    with ThreadPoolExecutor(1) as thread:  # A new thread has no scratch yet.
        before = restart_peak()
        output = thread.submit(gemm, a, b).result()
    return (peak_bytes() - before - output.nbytes) / (a.shape.numel() + b.shape.numel())


def _cases(pairs: Iterable[Pair], shapes: Sequence[Shape]) -> list[dict[str, Any]]:
    return [{"a": a, "b": b, **shape} for a, b in pairs for shape in shape_cases(shapes)]


def _operands(a: str, b: str, m: int, n: int, k: int) -> tuple[Operand, Operand]:
    """Under float scales, the weights have DeepSeek's tiles."""
    tile = (128, 128) if FORMATS[b].has_float_scales else None
    return _operand(a, torch.randn(m, k)), quantize(torch.randn(n, k), tile, format=b)


def _operand(kind: str, x: torch.Tensor) -> Operand:
    return quantize(x, format=kind) if kind in FORMATS else x.to(getattr(torch, kind))


def _values(operand: Operand, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return operand.dequantize(dtype) if isinstance(operand, MXTensor) else operand.to(dtype)
