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
from functools import partial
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
_TINY_LAUNCHES = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, quick=True)


def run(arguments: argparse.Namespace) -> int:
    version, rounds = require_triton().__version__, 1 if arguments.quick else _ROUNDS
    rows, card = [], Scorecard(arguments.quick)
    with worker(interpreted=False) as ours, worker(interpreted=True) as theirs:
        for name, workload in WORKLOADS.items():
            size = 1 if arguments.quick else workload.size
            first = ours.submit(time_call, name, size).result()
            turns = [(ours, size), (ours, _LARGER * size), *[(theirs, size)] * workload.is_compared]
            timings = [
                [side.submit(time_call, name, n).result() for side, n in turns]
                for _ in range(rounds)
            ]
            card.check(name, all(timing.is_right for each in timings for timing in each))
            seconds = np.array([[timing.seconds for timing in each] for each in timings]).T
            interpreted = seconds[2] if workload.is_compared else np.full(rounds, np.nan)
            rows.append(
                {
                    "kernel": name if arguments.quick else workload.label,
                    "interpreter s": np.median(interpreted),
                    "emulator s": np.median(seconds[0]),
                    "speedup": np.median(interpreted / seconds[0]),
                    "first launch s": first.seconds,
                    "time at 10×": np.median(seconds[1] / seconds[0]),
                    "MB at 10×": max(each[1].working_bytes for each in timings) / 1e6,
                }
            )
        tiny = median(ours.submit(time_tiny_launch).result() for _ in range(rounds))
    table = pd.DataFrame(rows)
    shown, speedups = table.round(3).astype(str).where(table.notna(), ""), table["speedup"].dropna()
    print(as_text(shown, [f"Medians of {rounds} rounds, in turn"], rows=None), end="\n\n")

    products = tensor_cores(64 if arguments.quick else 1024).run(rounds=5 * rounds, ceilings=False)
    card.check(products.name, products.ok)
    print(products, end="\n\n")

    card.at_least("over the interpreter: geometric mean", geometric_mean(speedups), 100)
    card.at_least("over the interpreter: worst case", speedups.min(), 30)
    card.at_most("time at ten times the size", table["time at 10×"].max(), 11)
    card.at_most("working memory at ten times the size", table["MB at 10×"].max(), 256, " MB")
    card.at_most("one tiny launch, warm", 1e3 * tiny, 0.3, " ms")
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
    is_compared: bool = True
    """The interpreter runs one program at a time, so it says nothing of those that wait."""


def _sum_rows(x: torch.Tensor) -> torch.Tensor:
    return x.sum(0)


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
    "sum_under_lock": Workload(
        "a lock, 100 programs", 100, lambda n: [(n, 256)], torch.float32, _sum_rows, 1e-5, False
    ),
    "sum_by_tickets": Workload(
        "tickets, 16 tiles × 32 splits",
        32,
        lambda n: [(n, 4096)],
        torch.float32,
        _sum_rows,
        1e-5,
        False,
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


def time_tiny_launch() -> float:
    """In a `worker`. One program adds 128 elements."""
    from workbench.kernels.gpu import textbook

    with emulate("sm_90"):
        x, y, out = (torch.ones(128, device="cuda") for _ in range(3))
        launch = partial(textbook._add[(1,)], x, y, out, 128, 128)
        launch()
        start = time.perf_counter()
        for _ in range(_TINY_LAUNCHES):
            launch()
        return (time.perf_counter() - start) / _TINY_LAUNCHES


def tensor_cores(size: int) -> Experiment:
    """A bf16 product as an H100 adds it, in tiles of 64 × 64, beside NumPy's in f32."""

    # This imports Triton, which a worker must not do until it has chosen how it runs.
    from workbench.emulator.operations.tensor_cores import Factor, product

    def modelled(a: Array, b: Array) -> Array:
        rows, adder = Factor.of(a.reshape(-1, 64, size), "bf16"), DEFAULT_TARGET.adders["f16"]
        columns = (Factor.of(x[None], "bf16") for x in np.hsplit(b, size // 64))
        tiles = [product(rows, each, np.zeros((1, 1, 1)), adder) for each in columns]
        return np.concatenate(tiles, -1).reshape(size, size)

    return Experiment(
        "tensor cores",
        cases=[{"n": size}],
        inputs=lambda n: tuple(torch.randn(2, n, n).bfloat16().float().numpy()),
        variants={"NumPy": np.matmul, "model": modelled},
        reference=lambda a, b: a.astype(np.float64) @ b,
    )
