"""Time the exact MXFP4 GEMM, from packed operands, beside f32 BLAS on decoded ones."""

import argparse
import math
from statistics import geometric_mean

from workbench.cli.bench.scorecard import Scorecard, add_arguments, least
from workbench.studies import mx_check
from workbench.studies import mx_gemm as study
from workbench.studies.findings import mean_speedup, speedups

__all__ = ["add_arguments", "run"]

_SQUARE = [(1500, 1500, 512), (512, 512, 1024), (2048, 2048, 2048)]
_THIN = [(1, 4096, 4096), (16, 4096, 4096)]
_TINY = [(32, 32, 256)]


def run(arguments: argparse.Namespace) -> int:
    card = Scorecard(arguments)
    square_shapes, thin_shapes = (_TINY, _TINY) if card.quick else (_SQUARE, _THIN)

    square = card.run(study.against_blas(square_shapes, "square"), "fast", 40.0)
    ratios = study.over_best_blas(square) or [math.nan]
    card.at_least("over the faster BLAS: geometric mean", geometric_mean(ratios), 2)
    for (m, n, k), published in study.TENSILELITE_GAINS.items():
        if (m, n, k) in square_shapes:
            gain = mean_speedup(square.where(m=m), "fast", "slow")
            card.at_least(f"over slow, {m}×{n}×{k} (TensileLite's gain)", gain, round(published))

    thin = card.run(study.against_blas(thin_shapes, "thin"), "fast", 30.0)
    for (m, n, k), ratio in zip(thin_shapes, study.over_best_blas(thin), strict=False):
        card.at_least(f"over the faster BLAS: {m}×{n}×{k}", ratio, 2)

    hard = card.run(study.hard_data(square_shapes), "normal", 10.0)
    for data, limit in (("spread of 8", 1.5), ("zero blocks", 1.5), ("whole range", 40)):
        cost = 1 / least(speedups(hard, data, "normal"))
        card.at_most(f"{data}: worst cost over normal data", cost, limit)

    for experiment in (study.quantizing, study.dequantizing):
        codec = card.run(experiment(256 if card.quick else 4096), "ours", 12.0)
        card.at_least(f"{codec.name} over torchao", mean_speedup(codec, "ours", "torchao"), 15)

    size = 256 if card.quick else 2048
    checking = card.run(mx_check.check_cost(size), "gemm")
    cost = 1 / least(speedups(checking, "check", "gemm"))
    card.at_most("a passing check: worst cost over the GEMM", cost, 3)
    diagnoses = mx_check.diagnosis_seconds(size)
    print(diagnoses.to_string(index=False, float_format="{:.2f}".format), end="\n\n")
    card.at_most("the slowest diagnosis", diagnoses.seconds.max(), 5, " s")
    return card.finish(square)
