"""Time the emulator beside Triton's interpreter. This says nothing of any GPU's speed.

The interpreter needs a process of its own, so both get one, and they take turns.
"""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import scaled_dot_product_attention

from workbench.benchmarks.peak_memory import peak_bytes, restart_peak
from workbench.benchmarks.scorecard import Scorecard, add_options
from workbench.emulator import emulate, move_to_gpu
from workbench.emulator.ir.values import Array
from workbench.experiment import Experiment
from workbench.experiment.analysis.tables import as_text
from workbench.machine import this_machine
from workbench.triton_support import require_triton
from workbench.triton_support.targets import DEFAULT_TARGET

_ROUNDS = 3
_LARGER = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, quick=True)


def run(arguments: argparse.Namespace) -> int:
    version, rounds = require_triton().__version__, 1 if arguments.quick else _ROUNDS
    rows, card = [], Scorecard(arguments.quick)
    with worker(interpreted=False) as ours, worker(interpreted=True) as theirs:
        for name, workload in WORKLOADS.items():
            size = 1 if arguments.quick else workload.size
            first = ours.submit(time_call, name, size).result()
            turns = [(theirs, size), (ours, size), (ours, _LARGER * size)]
            timings = [
                [side.submit(time_call, name, n).result() for side, n in turns]
                for _ in range(rounds)
            ]
            card.check(name, all(timing.is_right for each in timings for timing in each))
            interpreted, emulated, larger = zip(*timings, strict=True)
            rows.append(
                {
                    "kernel": name if arguments.quick else workload.label,
                    "interpreter s": median(timing.seconds for timing in interpreted),
                    "emulator s": median(timing.seconds for timing in emulated),
                    "speedup": median(slow.seconds / fast.seconds for slow, fast, _ in timings),
                    "first launch s": first.seconds,
                    "time at 10×": median(
                        large.seconds / fast.seconds for _, fast, large in timings
                    ),
                    "MB at 10×": max(timing.working_bytes for timing in larger) / 1e6,
                }
            )
    table = pd.DataFrame(rows)
    print(
        as_text(table.round(3).astype(str), [f"Medians of {rounds} rounds, in turn"], rows=None),
        end="\n\n",
    )

    products = tensor_cores(64 if arguments.quick else 1024).run(rounds=5 * rounds, ceilings=False)
    card.check(products.name, products.ok)
    print(products, end="\n\n")

    card.at_least("over the interpreter: geometric mean", geometric_mean(table["speedup"]), 25)
    card.at_least("over the interpreter: worst case", table["speedup"].min(), 8)
    card.at_most("time at ten times the size", table["time at 10×"].max(), 12.5)
    card.at_most("working memory at ten times the size", table["MB at 10×"].max(), 256, " MB")
    cost = products.speedup("model").speedup.iloc[0]
    card.at_most("the tensor-core model, as a multiple of NumPy's f32 matmul", cost, 20)
    return card.finish(f"{this_machine().model}, Triton {version}")


class Workload(NamedTuple):
    """`shapes` gives the inputs' for a size, in which the work is linear."""

    label: str
    size: int
    shapes: Callable[[int], list[tuple[int, ...]]]
    dtype: torch.dtype
    reference: Callable[..., torch.Tensor]
    tolerance: float
    """Of the largest error, over the largest value."""


WORKLOADS = {
    "add": Workload(
        "add, 2^22, f32", 4096, lambda n: [(n * 1024,)] * 2, torch.float32, torch.add, 1e-7
    ),
    "softmax": Workload(
        "softmax, 4096 × 1000, f32",
        4096,
        lambda n: [(n, 1000)],
        torch.float32,
        lambda x: x.softmax(-1),
        1e-6,
    ),
    "matmul": Workload(
        "matmul, 1024³, f32",
        16,
        lambda n: [(n * 64, 1024), (1024, 1024)],
        torch.float32,
        torch.matmul,
        1e-5,
    ),
    "attention": Workload(
        "causal attention, 8 × 1024 × 64, f16",
        8,
        lambda n: [(n, 1024, 64)] * 3,
        torch.float16,
        lambda q, k, v: scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0],
        1e-3,
    ),
}


class Timing(NamedTuple):
    seconds: float
    is_right: bool
    working_bytes: int
    """How far the call has raised the process's peak memory, less its output."""


def worker(interpreted: bool) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_choose, initargs=(interpreted,))


def _choose(interpreted: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(interpreted))


def inputs(name: str, size: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [
        torch.randn(shape, dtype=WORKLOADS[name].dtype) for shape in WORKLOADS[name].shapes(size)
    ]


def is_right(name: str, output: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    expected = WORKLOADS[name].reference(*(x.double() for x in operands))
    return bool((output - expected).abs().max() <= WORKLOADS[name].tolerance * expected.abs().max())


def call(name: str, operands: list[torch.Tensor]) -> torch.Tensor:
    from workbench.kernels.gpu import textbook  # Only once a worker has chosen how it runs.

    output: torch.Tensor = getattr(textbook, name)(*operands)
    return output


def time_call(name: str, size: int) -> Timing:
    """In a `worker`."""
    operands, gpu = inputs(name, size), emulate("sm_90")
    for operand in operands:
        move_to_gpu(operand)
    before = restart_peak()
    with nullcontext() if os.environ["TRITON_INTERPRET"] == "1" else gpu:
        start = time.perf_counter()
        output = call(name, operands)
        seconds = time.perf_counter() - start
    working = max(peak_bytes() - before - output.nbytes, 0)
    return Timing(seconds, is_right(name, output, operands) and not gpu.findings, working)


def tensor_cores(size: int) -> Experiment:
    """A bf16 product as an H100 adds it, with its operands' decoding, beside NumPy's in f32."""

    # This imports Triton, which a worker must not do until it has chosen how it runs.
    from workbench.emulator.operations.tensor_cores import Factor, product

    def modelled(a: Array, b: Array) -> Array:
        left, right = (Factor.of(x[None], "bf16") for x in (a, b))
        total: Array = product(left, right, np.zeros((1, 1, 1)), DEFAULT_TARGET.adders["f16"])[0]
        return total

    return Experiment(
        "tensor cores",
        cases=[{"n": size}],
        inputs=lambda n: tuple(torch.randn(2, n, n).bfloat16().float().numpy()),
        variants={"NumPy": np.matmul, "model": modelled},
        reference=lambda a, b: a.astype(np.float64) @ b,
    )
