"""Time the CPU softmax beside torch and ONNX Runtime: same threads, outputs preallocated."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import workbench
from workbench.benchmarks.scorecard import (
    Scorecard,
    add_options,
    fingerprint,
    least,
    mean_speedup,
    speedups,
)
from workbench.benchmarks.softmax import experiments, inputs
from workbench.experiment import Results
from workbench.studies import softmax as study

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
_BY_VALUES = {
    inputs.LOGITS: [(64, inputs.VOCABULARY)],
    inputs.CAUSAL: [(2048, 128), (1024, 1024)],
    inputs.WORST: [(2048, 128), (256, 1024)],
}
_QUICK = [(16, 200)]
_DTYPES = ["f32", "f16", "bf16"]
_PEERS = {"torch": ("torch", 3.5, 2), "onnx": ("ONNX Runtime, f32", 1.7, 1.2)}
_WORST_INPUT_ALLOWANCE = 1.5
_BUDGET = 1.0
"""Seconds for each case."""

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

    cases = study.cases(_QUICK if card.quick else _GRID, _DTYPES)
    grid = card.run(experiments.forward("grid", cases, with_copies=True), "ours", _BUDGET)
    for peer, (name, mean, worst) in _PEERS.items():
        card.at_least(f"over {name}: geometric mean", mean_speedup(grid, "ours", peer), mean)
        card.at_least(f"over {name}: worst case", least(speedups(grid, "ours", peer)), worst)
    shares = grid.frame.query("variant == 'ours'").assign(share=_copy_shares(grid))
    table = shares.pivot_table("share", ["rows", "cols"], "dtype", sort=False)
    print("Share of the speed of the faster copy loop, which is the limit")
    print(table.to_string(float_format="{:.0%}".format), end="\n\n")

    _by_values(card)
    _backward(card)

    shapes = [(16, 200, 0)] if card.quick else _AWKWARD
    cases = [{"rows": m, "cols": n, "dtype": "f32", "axis": axis} for m, n, axis in shapes]
    awkward = card.run(study.against_torch(cases, name="awkward shapes"), "ours", _BUDGET)
    card.at_least("awkward shapes: worst case", least(speedups(awkward, "ours", "torch")), 1.3)

    tiny = card.run(study.against_torch(study.cases([(8, 128)], ["f32"]), name="tiny"), "ours")
    cost = 1 / mean_speedup(tiny, "ours", "torch")
    card.at_most("8×128, whole call, over torch's time", cost, 1.3)

    cold, warm = first_softmax_seconds(repeats=1 if card.quick else 3)
    card.at_most("first call, from the disk cache", warm, 1.5, " s")
    card.at_most("first call, compiling", cold, 8, " s")
    return card.finish(fingerprint(grid))


def _by_values(card: Scorecard) -> None:
    """Real inputs must meet the targets for the worst shape. The worst input gets an allowance."""
    missing = "a quick run downloads nothing" if card.quick else inputs.without_logits()
    if missing:
        print(f"{inputs.LOGITS} were NOT MEASURED: {missing}.", end="\n\n")
    cases = [
        {"data": data, **case}
        for data, shapes in _BY_VALUES.items()
        for case in study.cases(_QUICK if card.quick else shapes, _DTYPES)
        if not (missing and data == inputs.LOGITS)
    ]
    results = card.run(experiments.forward("by values", cases), "ours", _BUDGET)
    for data in _BY_VALUES:
        allowance = _WORST_INPUT_ALLOWANCE if data == inputs.WORST else 1
        was_run = any(case["data"] == data for case in cases)
        for peer, (name, _, worst) in _PEERS.items():
            ratio = least(speedups(results.where(data=data), "ours", peer)) if was_run else math.nan
            card.at_least(f"{data}, over {name}", ratio, round(worst / allowance, 2))


def _backward(card: Scorecard) -> None:
    """Twice torch's speed, or 90% of the limit where that is less."""
    cases = study.cases(_QUICK if card.quick else [(2048, 2048)], _DTYPES)
    both = card.run(experiments.with_backward(cases), "ours", _BUDGET)
    for dtype, share in zip(_DTYPES, _copy_shares(both), strict=True):
        speedup = mean_speedup(both.where(dtype=dtype), "ours", "torch")
        name = f"forward and backward over torch, {dtype} ({share:.0%} of the limit)"
        card.at_least(name, speedup, round(min(2, 0.9 * speedup / share), 2))


def _copy_shares(results: Results) -> np.ndarray:
    """For each case, our speed over that of the faster copy loop."""
    tables = (results.speedup(copy).query("variant == 'ours'") for copy in experiments.COPIES)
    return np.asarray(np.min([table.speedup for table in tables], axis=0))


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
