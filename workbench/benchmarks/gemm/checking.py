"""What `wb.mx.check` costs when it passes, and when it must find a cause."""

import time

import pandas as pd
import torch

import workbench as wb
from workbench import mx
from workbench.mx import MXTensor
from workbench.studies.mx_check import PLANTED, decode_and_multiply, one_tile_left_unwritten


def check_cost(size: int = 2048) -> wb.Experiment:
    """The exact GEMM beside a passing check of a float32 matmul.

    On "normal" data float32 is exact. On "spread" data it rounds, so that `check` must also sum
    the terms' magnitudes.
    """

    def inputs(size: int, data: str) -> tuple[torch.Tensor, MXTensor, MXTensor]:
        a, b = (_quantized_normal(size, spread=8 if data == "spread" else 0) for _ in range(2))
        return decode_and_multiply(a, b), a, b

    def is_right(
        result: torch.Tensor | mx.Report, output: torch.Tensor, a: MXTensor, b: MXTensor
    ) -> mx.Report:
        return result if isinstance(result, mx.Report) else mx.check(result, a, b)

    return wb.Experiment(
        "The cost of a passing check",
        cases=wb.grid(size=[size], data=["normal", "spread"]),
        inputs=inputs,
        variants={"gemm": lambda output, a, b: mx.gemm(a, b), "check": mx.check},
        check=is_right,
        flops=lambda size: 2 * size**3,
    )


def diagnosis_seconds(size: int = 2048) -> pd.DataFrame:
    """For each planted mistake, the cause that a failing check finds, and the seconds it takes."""
    a, b = mx.revealing_operands(size, size, size)
    mx.check(one_tile_left_unwritten(a[:8], b[:8]), a[:8], b[:8])  # compiles
    rows = []
    for name, kernel in PLANTED.items():
        output = kernel(a, b)
        start = time.perf_counter()
        cause = mx.check(output, a, b).cause
        rows.append({"planted": name, "cause": cause, "seconds": time.perf_counter() - start})
    return pd.DataFrame(rows)


def _quantized_normal(size: int, spread: int) -> MXTensor:
    exponents = torch.randint(0, spread + 1, (size, size // 32, 1))
    return mx.quantize((torch.randn(size, size // 32, 32) * exponents.exp2()).flatten(1))
