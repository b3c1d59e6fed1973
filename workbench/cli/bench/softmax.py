"""Time the CPU softmax beside torch and ONNX Runtime: same threads, outputs preallocated."""

import argparse

from workbench.cli.bench.scorecard import Scorecard, add_arguments, least
from workbench.studies import softmax as study
from workbench.studies.findings import mean_speedup, speedups
from workbench.studies.softmax_peers import onnx_runtime
from workbench.studies.startup import first_softmax_seconds

__all__ = ["add_arguments", "run"]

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


def run(arguments: argparse.Namespace) -> int:
    card = Scorecard(arguments)
    dtypes = list(_COPY_SHARES)

    cases = study.cases([(16, 200)] if card.quick else _GRID, dtypes)
    grid = card.run(study.against_torch(cases, name="grid", onnx=onnx_runtime()), "ours", 8.0)
    for peer, (name, mean, worst) in _PEERS.items():
        card.at_least(f"over {name}: geometric mean", mean_speedup(grid, "ours", peer), mean)
        card.at_least(f"over {name}: worst case", least(speedups(grid, "ours", peer)), worst)

    cases = study.cases([(16, 200) if card.quick else (2048, 2048)], dtypes)
    both = card.run(study.with_backward(cases), "ours")
    for dtype in dtypes:
        speedup = mean_speedup(both.where(dtype=dtype), "ours", "torch")
        card.at_least(f"forward and backward over torch, {dtype}", speedup, 2)

    cases = study.cases([(16, 200) if card.quick else (8192, 8192)], dtypes)
    copy = card.run(study.against_copy(cases), "ours")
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
    return card.finish(grid)
