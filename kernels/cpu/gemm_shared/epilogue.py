"""What follows the sum, in float64, while a run of outputs is in registers.

    relu(sum * (factor * factor * ...) + weight * addend + weight * addend ...)

Each operation is rounded by itself. The terms come in a table of int64, so that one compiled kernel
serves every epilogue: a header, the fields of each term, and each term's address in each batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..simd import (
    Pointer,
    Vector,
    astype,
    buffer_for,
    cast,
    compiled,
    full,
    load,
    pointer_to,
    read,
    step_of,
    where,
    write,
)

_FACTORS, _TERMS, _RELU, _HEADER = range(4)
_ITEMSIZE, _ROW_STRIDE, _COL_STRIDE, _WEIGHT, _FIELDS = range(5)

Position = tuple[int, int, int, int]
"""The batch, the row, the first column and the number of columns."""


class Terms(NamedTuple):
    """float32 or float64 CPU tensors of the output's shape, with any strides."""

    factors: Sequence[torch.Tensor]
    """Where the first is 0, so is the product."""
    addends: Sequence[tuple[float, torch.Tensor]]
    relu: bool

    def table(self) -> np.ndarray:
        terms = [*((1.0, factor) for factor in self.factors), *self.addends]
        words, addresses = [len(self.factors), len(terms), self.relu], []
        for weight, tensor in terms:
            *batch_strides, row_stride, col_stride = (x * tensor.itemsize for x in tensor.stride())
            words += tensor.itemsize, row_stride, col_stride, int(np.float64(weight).view(np.int64))
            if not (address := tensor.data_ptr()):
                raise ValueError("A tensor has no memory (fake, or freed); pass a real one.")
            starts = np.array(address)
            for size, stride in zip(tensor.shape, batch_strides, strict=False):
                starts = starts[..., None] + stride * np.arange(size)
            addresses.append(starts.ravel())
        return np.concatenate([words, np.array(addresses, np.int64).T.ravel()], dtype=np.int64)


@compiled
def _element(start: Pointer, itemsize: int) -> float:
    return float(
        read(cast(start, "float64"), 0) if itemsize == 8 else read(cast(start, "float32"), 0)
    )


@compiled
def _load_term(table: Pointer, index: int, position: Position, spare: Pointer) -> Vector:
    batch, row, col, columns = position
    fields, terms = table + (_HEADER + index * _FIELDS), read(table, _TERMS)
    itemsize, stride = read(fields, _ITEMSIZE), read(fields, _COL_STRIDE)
    address = read(table, _HEADER + terms * _FIELDS + batch * terms + index)
    start = pointer_to(address + row * read(fields, _ROW_STRIDE) + col * stride, "uint8")
    if stride == 0:
        return full(spare, _element(start, itemsize))
    if stride != itemsize or columns != step_of(spare):
        for at in range(columns):
            write(spare, at, _element(start + at * stride, itemsize))
        return load(spare, 0)
    if itemsize == 8:
        return load(buffer_for(spare, start), 0)
    widened: Vector = astype(load(cast(buffer_for(spare, start), "float32"), 0), "float64")
    return widened


@compiled
def apply_epilogue(values: Vector, address: int, position: Position, spare: Pointer) -> Vector:
    """`spare` has room for `values`, which are one step of it."""
    table = pointer_to(address, "int64")
    factors, alpha, product = read(table, _FACTORS), values, values
    for index in range(factors):
        factor = _load_term(table, index, position, spare)
        if index == 0:
            alpha = product = factor
        else:
            product = product * factor
    if factors:
        values = where(alpha == 0, 0.0, values * product)
    for index in range(factors, read(table, _TERMS)):
        weight = read(cast(table, "float64"), _HEADER + index * _FIELDS + _WEIGHT)
        values = values + _load_term(table, index, position, spare) * weight
    if read(table, _RELU):
        values = where(values <= 0, 0.0, values)
    return where(values == values, values, math.nan)
