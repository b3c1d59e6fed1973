"""Time the exact GEMM, from packed operands, beside inexact products on converted ones."""

import argparse
import math
from collections.abc import Sequence
from statistics import geometric_mean

import pandas as pd
import torch

from workbench.benchmarks.gemm import checking, codec, formats, peers
from workbench.benchmarks.scorecard import (
    Scorecard,
    add_options,
    fingerprint,
    least,
    mean_speedup,
    speedups,
)
from workbench.experiment import Results
from workbench.formats.blocks import MICROSCALED
from workbench.kernels.cpu.simd import BEST_ISA
from workbench.machine import measured_ceilings
from workbench.studies import mx_gemm as study

_SQUARE = [(1500, 1500, 512), (512, 512, 1024), (2048, 2048, 2048)]
_THIN = [(1, 4096, 4096), (16, 4096, 4096)]
_SERVED = [(2048, 2048, 2048), (16, 4096, 4096)]
_RAGGED = [(2048, 2048, 2048), (16 * formats.GROUPS, 4096, 4096)]
_SMALL = (64, 64, 128)
_TINY = [(32, 32, 256)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, quick=True, out=True)


def run(arguments: argparse.Namespace) -> int:
    card = Scorecard(arguments.quick, arguments.out)
    square_shapes, thin_shapes = (_TINY, _TINY) if card.quick else (_SQUARE, _THIN)

    square = card.run(study.against_blas(square_shapes, "square"), "fast", 40.0)
    ratios = _over_best_blas(square) or [math.nan]
    card.at_least("over the faster BLAS: geometric mean", geometric_mean(ratios), 2)
    for (m, n, k), published in study.TENSILELITE_GAINS.items():
        if (m, n, k) in square_shapes:
            gain = mean_speedup(square.where(m=m), "fast", "slow")
            card.at_least(f"over slow, {m}×{n}×{k} (TensileLite's gain)", gain, round(published))

    thin = card.run(study.against_blas(thin_shapes, "thin"), "fast", 30.0)
    for (m, n, k), ratio in zip(thin_shapes, _over_best_blas(thin), strict=False):
        card.at_least(f"over the faster BLAS: {m}×{n}×{k}", ratio, 2)

    small = card.run(study.against_blas([_SMALL], "small"), "fast")
    card.at_least("over torch f32: 64×64×128", mean_speedup(small, "fast", study.BLAS[0]), 1)

    narrow = card.run(peers.against_narrow(square_shapes, "narrow square"), "fast", 15.0)
    card.at_least("over torch int8: worst case", least(speedups(narrow, "fast", peers.INT8)), 1)
    vector = card.run(peers.against_narrow(thin_shapes[:1], "narrow thin"), "fast", 15.0)
    card.at_least("over MatMulNBits: 1×4096×4096", mean_speedup(vector, "fast", peers.INT4), 1)
    _print_shares(card, square, narrow)

    fused = card.run(peers.with_epilogue(square_shapes), "plain", 10.0)
    card.at_most("an epilogue: worst cost", 1 / least(speedups(fused, "fused", "plain")), 1.3)

    hard = card.run(study.hard_data(square_shapes), "normal", 10.0)
    for data, limit in (("spread of 8", 1.5), ("zero blocks", 1.5), ("whole range", 40)):
        cost = 1 / least(speedups(hard, data, "unfolded"))
        card.at_most(f"{data}: worst cost over unfolded normal data", cost, limit)

    _other_formats(card)
    _codec(card)

    size = 256 if card.quick else 2048
    passing = card.run(checking.check_cost(size), "gemm")
    cost = 1 / least(speedups(passing, "check", "gemm"))
    card.at_most("a passing check: worst cost over the GEMM", cost, 3)
    diagnoses = checking.diagnosis_seconds(size)
    print(diagnoses.to_string(index=False, float_format="{:.2f}".format), end="\n\n")
    card.at_most("the slowest diagnosis", diagnoses.seconds.max(), 5, " s")
    return card.finish(fingerprint(square))


def _other_formats(card: Scorecard) -> None:
    shapes = _TINY if card.quick else _SERVED
    for dtype, pairs in ((torch.float32, formats.NVFP4), (torch.float64, formats.WIDER)):
        name = f"against {str(dtype).removeprefix('torch.')} BLAS"
        results = card.run(formats.against_blas(name, pairs, shapes, dtype), "fast", 10.0)
        for m, n, k in shapes:
            ratio = least(_over_best_blas(results.where(m=m), formats.BLAS))
            if dtype == torch.float32:
                card.at_least(f"NVFP4 over the faster f32 BLAS: {m}×{n}×{k}", ratio, 1.5)
            else:
                card.at_most(
                    f"wider and mixed: worst cost over f64 BLAS, {m}×{n}×{k}", 1 / ratio, 2
                )
    scaled = formats.against_blas("float scales", formats.FLOAT_SCALED, shapes[:1], torch.float64)
    cost = 1 / least(_over_best_blas(card.run(scaled, "fast", 10.0), formats.BLAS))
    card.at_most("float scales: worst cost over f64 BLAS, {}×{}×{}".format(*shapes[0]), cost, 1.3)
    memory = formats.working_bytes(formats.WIDER, shapes)
    card.at_most("wider and mixed: working memory an operand element", memory, 12, " B")

    groups = card.run(formats.grouped(formats.GROUPED, _TINY if card.quick else _RAGGED), "grouped")
    for name, results, limit in (
        ("MXFP4", groups.where(a="mxfp4", b="mxfp4"), 1.15),
        ("any pair", groups, 1.3),
    ):
        cost = 1 / least(speedups(results, "grouped", formats.ALL_WEIGHTS))
        figure = (
            f"{formats.GROUPS} groups, {name}: worst cost over one product with all the weights"
        )
        card.at_most(figure, cost, limit)


def _codec(card: Scorecard) -> None:
    size = 256 if card.quick else 4096
    packing = card.run(codec.quantizing(size), "ours", 8.0)
    for format in MICROSCALED:
        ratio = mean_speedup(packing.where(format=format), "ours", "torchao")
        card.at_least(f"quantize over torchao: {format}", ratio, 15 if format == "mxfp4" else 10)
    unpacking = card.run(codec.dequantizing(size), "ours", 12.0)
    card.at_least("dequantize over torchao", mean_speedup(unpacking, "ours", "torchao"), 15)


def _print_shares(card: Scorecard, square: Results, narrow: Results) -> None:
    ceilings = measured_ceilings()
    blas = peers.shares(square, ceilings, dict.fromkeys(study.BLAS, "f32"))
    integers = peers.shares(
        narrow, ceilings, dict.fromkeys(("fast", peers.INT8, peers.INT4), "int8")
    )
    print("Share of the ceiling: int8's for the integer products, f32's for BLAS")
    print(pd.concat([integers, blas], axis=1).to_string(float_format="{:.0%}".format), end="\n\n")
    if not card.quick:
        for name, share in blas.max().items():
            if share < study.HELD_BACK:
                print(f"{name} is HELD BACK here: at best {share:.0%} of the ceiling.")
    if "fast" not in integers:
        return
    share = geometric_mean(integers["fast"])
    fair = share * ceilings.gflops["int8"] / ceilings.gflops["f32"]
    print(f"Over a BLAS that ran at the f32 ceiling, ours would be {fair:.2f}×.", end="\n\n")
    if BEST_ISA.name == "avx2":
        card.at_least("share of the int8 ceiling: worst case", 100 * min(integers["fast"]), 70, "%")


def _over_best_blas(results: Results, libraries: Sequence[str] = study.BLAS) -> list[float]:
    """For each case, the fast path's speedup over whichever BLAS was faster."""
    ratios = (speedups(results, "fast", peer) for peer in libraries)
    return [min(pair) for pair in zip(*ratios, strict=False)]
