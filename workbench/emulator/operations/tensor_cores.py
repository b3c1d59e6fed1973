"""Hand tiles to the compiled products: NVIDIA's tensor cores, and chains of multiply-adds."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.emulator.ir.floats import contiguous
from workbench.emulator.ir.values import NARROW, Array, spread
from workbench.emulator.native import products, tensor_core
from workbench.emulator.native.regions import address
from workbench.formats.elements import E2M1
from workbench.formats.tensor_cores import Adder
from workbench.kernels.cpu.runtime import Launch, kernel, record_launches
from workbench.kernels.cpu.simd import Access

_FORMATS = NARROW | {"e2m1": E2M1, "f32": NARROW["bf16"]}  # bf16 has the exponents of f32.
_PRODUCTS_A_THREAD = 1 << 21  # Fewer do not repay its start.
_FMAS_A_PRODUCT = 4  # So many take as long as one product in the model.
_VECTOR_BYTES = 4 * products.COLUMNS
_POINTERS = "a", "b", "c", "out", "unusual"
_INT32_TERMS = 1 << 29  # A product is less than 4 times its exponent's power of two.


class Factor(NamedTuple):
    """Matrices, and what decides the exponent that the hardware reads in each element."""

    values: Array
    least: int
    """A subnormal counts as having this exponent."""
    scales: Array | None = None

    @classmethod
    def of(cls, values: Array, element: str, scales: Array | None = None) -> "Factor":
        return cls(values, _FORMATS[element].min_exponent, scales)

    def in_f64(self) -> tuple[Array, Array]:
        """The scaled values and their exponents, as [matrices, rows, columns]."""
        values = np.ascontiguousarray(self.values, np.float64)
        exponents = tensor_core.exponents(values.ravel(), self.least).reshape(values.shape)
        if self.scales is not None:
            values, exponents = values * self.scales, exponents + _scale_exponents(self.scales)
        return _matrices(values), _matrices(exponents)


def chained_product(a: Array, b: Array, c: Array) -> Array:
    """a @ b + c in f32 or f64, by one fused multiply-add for each k in turn, starting from c."""
    return _in_vectors(products.chain, a, b, c)


def product(a: Factor, b: Factor, c: Array, adder: Adder, in_f16: bool = False) -> Array:
    """a @ b + c, as f32. Each has a leading axis of programs, which may be 1."""
    shape = _result_shape(a.values, b.values, c)
    unusual = np.ones(math.prod(shape[:-2]), np.int8)
    is_plain = all(x.scales is None and x.values.dtype == np.float32 for x in (a, b))
    if is_plain and not in_f16 and adder.group << adder.fraction_bits <= _INT32_TERMS:
        total = _in_vectors(
            *(products.cut_sums, a.values, b.values, c.astype(np.float32, copy=False), unusual),
            a_least=a.least,
            b_least=b.least,
            group=adder.group,
            fraction_bits=adder.fraction_bits,
            result_bits=adder.result_bits,
        )
    else:
        total = np.empty(shape, np.float32)
    if len(chosen := np.flatnonzero(unusual)):
        sums = _matrices(spread(c, shape))[chosen].astype(np.float64)
        options = adder.group, adder.fraction_bits, 10 if in_f16 else adder.result_bits, in_f16
        factors = *a.in_f64(), *b.in_f64()

        def run(first: int, end: int) -> None:
            tensor_core.multiply_add(*factors, sums[first:end], chosen[first:end], *options)

        _share(run, len(sums), sums.size * a.values.shape[-1])
        _matrices(total)[chosen] = sums
    return total


def _in_vectors(
    body: Callable[..., None], a: Array, b: Array, c: Array, *unusual: Array, **numbers: int
) -> Array:
    """Run a kernel of native/products.py. Zeros pad a tile that is smaller than its blocks."""
    shape, depth = _result_shape(a, b, c), a.shape[-1]
    rows, columns = (
        shape[-2] + -shape[-2] % products.ROWS,
        shape[-1] + -shape[-1] % products.COLUMNS,
    )
    c = spread(c, (len(c), *shape[1:]))
    a, b, c = _padded(a, rows, depth), _padded(b, depth, columns), _padded(c, rows, columns)
    out = np.empty((math.prod(shape[:-2]), rows, columns), c.dtype)
    counts = {"a_count": len(a), "b_count": len(b), "c_count": len(c)}
    pointers = dict(zip(_POINTERS, map(_Memory, (a, b, c, out, *unusual)), strict=False))

    def run(first: int, end: int) -> None:
        launch = _bound(body, out.dtype, end - first, rows, columns, depth, **counts, **numbers)
        with record_launches():  # It is no kernel of the user's, for `wb.inspect` to show.
            launch(first_task=first, **pointers)

    _share(run, len(out), out.size * depth // (1 if unusual else _FMAS_A_PRODUCT))
    is_padded = (rows, columns) != shape[-2:]
    return (out[:, : shape[-2], : shape[-1]].copy() if is_padded else out).reshape(shape)


def _share(run: Callable[[int, int], object], tasks: int, work: int) -> None:
    """Call `run` with the first task and the end of each thread's share.

    torch's own threads would spin between two products, and a test's budget would count that.
    """
    if (threads := min(torch.get_num_threads(), work // _PRODUCTS_A_THREAD, tasks)) <= 1:
        run(0, tasks)
        return
    bounds = [tasks * thread // threads for thread in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, bounds[1:-1], bounds[2:])
        run(*bounds[:2])
        list(others)


@lru_cache(maxsize=1024)
def _bound(
    body: Callable[..., None],
    dtype: np.dtype[Any],
    tasks: int,
    rows: int,
    columns: int,
    depth: int,
    **numbers: int,
) -> Launch:
    access, cuts = Access(dtype.name, _VECTOR_BYTES // dtype.itemsize), body is products.cut_sums
    flags = {"unusual": Access("int8")} if cuts else {}
    return kernel(body, a=access, b=access, c=access, out=access, **flags).bind(
        tasks=tasks,
        threads=1,
        scratch_bytes=depth * (4 * rows + 2 * columns) * cuts,
        rows=rows,
        columns=columns,
        depth=depth,
        **numbers,
    )


class _Memory(NamedTuple):
    """A launch asks a tensor for its address."""

    array: Array

    def data_ptr(self) -> int:
        return address(self.array)  # type: ignore[no-any-return]


def _result_shape(a: Array, b: Array, c: Array) -> tuple[int, ...]:
    return max(len(a), len(b), len(c)), *a.shape[1:-1], b.shape[-1]


def _matrices(x: Array) -> Array:
    return contiguous(x).reshape(-1, *x.shape[-2:])


def _padded(x: Array, rows: int, columns: int) -> Array:
    if (x := _matrices(x)).shape[1:] == (rows, columns):
        return x
    return np.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])))


def scaled_product(
    sides: Sequence[tuple[Array, Array]], formats: Sequence[str], c: Array, adder: Adder
) -> Array:
    """Each side is its elements and their scales, as [programs, rows, K]."""
    if adder.exact_run > 1:
        return _product_of_runs(sides, c, adder)
    (a, a_scales), (b, b_scales) = sides
    return product(
        Factor.of(a, formats[0], a_scales), Factor.of(b.mT, formats[1], b_scales.mT), c, adder
    )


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
