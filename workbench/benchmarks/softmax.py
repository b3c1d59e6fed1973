"""Time the CPU softmax beside torch and ONNX Runtime: same threads, outputs preallocated."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

import workbench
from workbench.benchmarks.scorecard import (
    Scorecard,
    add_options,
    fingerprint,
    least,
    mean_speedup,
    speedups,
)
from workbench.experiment import Experiment, Variant
from workbench.ops.softmax import softmax
from workbench.studies import softmax as study
from workbench.studies import softmax_peers as peers

_GRID = [
    (256, 1024),
    (2048, 128),
    (128, 2000),
    (4096, 2048),
    (8192, 8192),
    (64, 50257),
    (64, 131072),
]
_AWKWARD = [(65536, 10, -1), (1536, 197, -1), (1, 4194304, -1), (4096, 1024, 0)]
_PEERS = {"torch": ("torch", 3.2, 2), "onnx": ("ONNX Runtime, f32", 1.5, 1.1)}
_COPY_SHARES = {"f32": 90, "f16": 60, "bf16": 60}

_PROGRAM = """
import time, torch
x = torch.randn(256, 1024)
start = time.perf_counter()
import workbench
workbench.softmax(x)
print(time.perf_counter() - start)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, quick=True, out=True)


def run(arguments: argparse.Namespace) -> int:
    card = Scorecard(arguments.quick, arguments.out)
    dtypes = list(_COPY_SHARES)

    cases = study.cases([(16, 200)] if card.quick else _GRID, dtypes)
    grid = card.run(study.against_torch(cases, name="grid", onnx=peers.onnx_runtime()), "ours", 8.0)
    for peer, (name, mean, worst) in _PEERS.items():
        card.at_least(f"over {name}: geometric mean", mean_speedup(grid, "ours", peer), mean)
        card.at_least(f"over {name}: worst case", least(speedups(grid, "ours", peer)), worst)

    cases = study.cases([(16, 200) if card.quick else (2048, 2048)], dtypes)
    both = card.run(with_backward(cases), "ours")
    for dtype in dtypes:
        speedup = mean_speedup(both.where(dtype=dtype), "ours", "torch")
        card.at_least(f"forward and backward over torch, {dtype}", speedup, 2)

    cases = study.cases([(16, 200) if card.quick else (8192, 8192)], dtypes)
    copy = card.run(against_copy(cases), "ours")
    for dtype, target in _COPY_SHARES.items():
        share = 100 * mean_speedup(copy.where(dtype=dtype), "ours", "copy")
        card.at_least(f"share of a copy's bandwidth, {dtype}", share, target, "%")

    shapes = [(16, 200, 0)] if card.quick else _AWKWARD
    cases = [{"rows": m, "cols": n, "dtype": "f32", "axis": axis} for m, n, axis in shapes]
    awkward = card.run(study.against_torch(cases, name="awkward shapes"), "ours")
    card.at_least("awkward shapes: worst case", least(speedups(awkward, "ours", "torch")), 1.3)

    tiny = card.run(study.against_torch(study.cases([(8, 128)], ["f32"]), name="tiny"), "ours")
    card.at_most(
        "8×128, whole call, over torch's time", 1 / mean_speedup(tiny, "ours", "torch"), 1.5
    )

    cold, warm = first_softmax_seconds(repeats=1 if card.quick else 3)
    card.at_most("first call, from the disk cache", warm, 1.5, " s")
    card.at_most("first call, compiling", cold, 8, " s")
    return card.finish(fingerprint(grid))


def with_backward(chosen: list[study.Case]) -> Experiment:
    """Through autograd, so both allocate their results."""
    variants = {"torch": Variant(torch.softmax), "ours": Variant(softmax)}
    return study.experiment(
        "forward and backward",
        chosen,
        variants,
        reference=lambda x, dim: x.double().softmax(dim),
        backward=True,
    )


def against_copy(chosen: list[study.Case]) -> Experiment:
    """A copy moves the same bytes and computes nothing."""

    def is_right(output: torch.Tensor | dict[str, torch.Tensor], x: torch.Tensor, dim: int) -> bool:
        if isinstance(output, dict):  # Only the copy says that it is one.
            return torch.equal(output["copy"], x)
        rtol = max(torch.finfo(x.dtype).eps * 2, 1e-5)
        return torch.allclose(output, x.softmax(dim), rtol, 2.0**-24)

    kernels: dict[str, Any] = {
        "copy": lambda x, dim, out: {"copy": out.copy_(x)},
        "ours": peers.ours,
    }
    variants = {name: peers.preallocated(kernel) for name, kernel in kernels.items()}
    return study.experiment("copy", chosen, variants, reference=None, check=is_right)


def first_softmax_seconds(repeats: int) -> tuple[float, float]:
    """Medians, beyond importing torch: with an empty disk cache, and with a filled one."""
    pairs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((_seconds(cache), _seconds(cache)))
    cold, warm = zip(*pairs, strict=True)
    return median(cold), median(warm)


def _seconds(cache: str) -> float:
    printed = subprocess.check_output(
        [sys.executable, "-c", _PROGRAM],
        cwd=Path(workbench.__file__).parent.parent,
        env={**os.environ, "NUMBA_CACHE_DIR": cache},
    )
    return float(printed)
