"""Hand tiles to the compiled model of NVIDIA's tensor cores."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from workbench.emulator.ir.values import NARROW, Array
from workbench.emulator.native import tensor_core
from workbench.formats.elements import E2M1
from workbench.formats.tensor_cores import Adder

_FORMATS = NARROW | {"e2m1": E2M1, "f32": NARROW["bf16"]}  # bf16 has the exponents of f32.
_PRODUCTS_A_THREAD = 1 << 20  # Fewer do not repay its start.


class Factor(NamedTuple):
    """A matrix in f64, and the exponent that the hardware reads in each element."""

    values: Array
    exponents: Array

    @classmethod
    def of(cls, values: Array, element: str) -> "Factor":
        values = np.ascontiguousarray(values, np.float64)
        exponents = tensor_core.exponents(values.ravel(), _FORMATS[element].min_exponent)
        return cls(values, exponents.reshape(values.shape))


def product(a: Factor, b: Factor, c: Array, adder: Adder, in_f16: bool = False) -> Array:
    """a @ b + c, as f32. Each has a leading axis of programs, which may be 1."""
    shape = np.broadcast_shapes(
        c.shape, (*a.values.shape[:-1], 1), (*b.values.shape[:-2], 1, b.values.shape[-1])
    )
    total = np.empty(shape)
    total[...] = c
    sums = total.reshape(-1, *shape[-2:])
    operands = [np.ascontiguousarray(x).reshape(-1, *x.shape[-2:]) for x in (*a, *b)]
    work = total.size * a.values.shape[-1] // _PRODUCTS_A_THREAD
    threads = max(min(torch.get_num_threads(), work, sums.shape[1]), 1)

    def add_rows(thread: int) -> None:
        rows = [sums.shape[1] * part // threads for part in (thread, thread + 1)]
        options = adder.group, adder.fraction_bits, 10 if in_f16 else adder.result_bits, in_f16
        tensor_core.multiply_add(*operands, sums, *rows, *options)

    if threads == 1:
        add_rows(0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            others = pool.map(add_rows, range(1, threads))
            add_rows(0)
            list(others)
    return total.astype(np.float32)


def scaled_product(
    sides: Sequence[tuple[Array, Array]], formats: Sequence[str], c: Array, adder: Adder
) -> Array:
    """Each side is its elements and their scales, as [programs, rows, K]."""
    if adder.exact_run > 1:
        return _product_of_runs(sides, c, adder)
    a, b = (
        Factor(values * scales, Factor.of(values, element).exponents + _scale_exponents(scales))
        for (values, scales), element in zip(sides, formats, strict=True)
    )
    return product(a, Factor(*(x.mT for x in b)), c, adder)


def _scale_exponents(scales: Array) -> Array:
    return np.where(scales == 0, tensor_core.ZERO_EXPONENT, np.frexp(scales)[1] - 1).astype(
        np.int16
    )


def _product_of_runs(sides: Sequence[tuple[Array, Array]], c: Array, adder: Adder) -> Array:
    (a, a_scales), (b, b_scales) = (np.broadcast_arrays(*side) for side in sides)
    terms, exponents = [], []
    for start in range(0, a.shape[-1], adder.exact_run):
        run = slice(start, start + adder.exact_run)
        left, right = a_scales[..., start, None], b_scales[..., None, :, start]
        terms.append(a[..., run] @ b[..., run].mT * left * right)
        exponents.append(_scale_exponents(left) + _scale_exponents(right))
    shape = np.broadcast_shapes(terms[0].shape, c.shape)
    total = np.broadcast_to(c, shape).astype(np.float64).ravel()
    stacked = (
        np.stack([np.broadcast_to(x, shape).ravel() for x in each]) for each in (terms, exponents)
    )
    tensor_core.add_terms(*stacked, total, adder.group // adder.exact_run, adder.fraction_bits)
    return total.reshape(shape).astype(np.float32)
