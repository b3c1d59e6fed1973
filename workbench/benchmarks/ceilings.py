"""Measure this CPU's ceilings anew, and check that no library beats them."""

import argparse
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import torch

from workbench import mx
from workbench.benchmarks.scorecard import Scorecard, add_options
from workbench.machine import Ceilings, measured_ceilings
from workbench.machine.cpu_ceilings import probe_working_sets

_MOST_PERCENT = 115  # Noise can put a library this far above a true ceiling.

Attempt = tuple[str, str, float, Callable[[], object]]
"""The roof, the library call's name, its bytes or operations, and the call."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser, quick=True)


def run(arguments: argparse.Namespace) -> int:
    ceilings = measured_ceilings(refresh=True)
    table = challenge(ceilings, 256 if arguments.quick else 2048)
    if ceilings.busy:
        print("The machine was busy, so these ceilings may be too low, and are not kept.")
    print("GB/s for memory, G operations/s for arithmetic")
    rates = {name: table[name].map("{:,.0f}".format) for name in ("ceiling", "reached")}
    print(table.assign(**rates).drop(columns="share").to_string(index=False), end="\n\n")
    card = Scorecard(arguments.quick)
    for roof, share in zip(table.roof, table.share, strict=True):
        name = f"{roof}: the closest library's share of the ceiling"
        card.at_most(name, 100 * share, _MOST_PERCENT, "%", required=True)
    return card.finish()


def challenge(ceilings: Ceilings, size: int) -> pd.DataFrame:
    """For each roof, the library call that comes closest at its best, and its share of the roof."""
    roofs = {**ceilings.gb_per_s, **ceilings.gflops}
    rows = []
    for roof, name, work, call in (*_moving(ceilings), *_multiplying(size)):
        rate = work / min(timeit.repeat(call, number=1, repeat=10)) / 1e9
        rows.append((roof, roofs[roof], name, rate, rate / roofs[roof]))
    table = pd.DataFrame(rows, columns=["roof", "ceiling", "closest", "reached", "share"])
    return table.loc[table.groupby("roof", sort=False).share.idxmax()]


def _moving(ceilings: Ceilings) -> Iterator[Attempt]:
    capacities = {level: int(size) for level, size in ceilings.capacity_bytes.items()}
    for level, nbytes in probe_working_sets(capacities).items():
        x = torch.ones(nbytes // 8 * 2)
        first, second = x.chunk(2)
        yield level, "torch sum", nbytes, x.sum
        yield level, "torch fill_", nbytes, partial(x.fill_, 1)
        yield level, "torch neg_", 2 * nbytes, x.neg_
        yield level, "torch copy_", nbytes, partial(first.copy_, second)
        yield level, "NumPy copyto", nbytes, partial(np.copyto, first.numpy(), second.numpy())


def _multiplying(size: int) -> Iterator[Attempt]:
    work, x = 2.0 * size**3, torch.randn(size, size)
    small, fp4 = (x * 10).to(torch.int8), mx.quantize(x)
    yield "int8", "torch _int_mm", work / 8, partial(torch._int_mm, small[: size // 8], small.T)
    yield "int8", "wb.mx.gemm", work, partial(mx.gemm, fp4, fp4)
    operands = {"f32": x, "f64": x.double()}
    for unit, each in operands.items():
        yield unit, "torch matmul", work, partial(torch.matmul, each, each)
    for unit, each in operands.items():
        yield unit, "NumPy matmul", work, partial(np.matmul, each.numpy(), each.numpy())
