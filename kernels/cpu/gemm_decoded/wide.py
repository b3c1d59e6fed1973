"""Sum a chunk's products without rounding, whatever their range.

Adding and subtracting a large number splits each product into a high part and the rest. The high
parts are multiples of one quantum, so float64 adds them exactly. The rest is split again, about 40
bits lower each time, until nothing is left (Rump, Ogita and Oishi's error-free extraction).
"""

import math

from ..gemm_shared.wide import wide_to_float
from ..simd import (
    Pointer,
    Scalar,
    compiled,
    full,
    fused_multiply_add,
    inline,
    load,
    maximum,
    power_of_two,
    read,
    reduce_max,
    reduce_sum,
    step_of,
    store,
    subroutine,
    where,
    write,
)
from .config import MAX_CHUNK_BYTES
from .floats import by_steps, exponent_of
from .tiles import Tile

LIMBS = 24
_LOWEST = -384
"""The first limb's exponent. Products lie from 2^-330 to 2^288, and a float64 has 53 bits."""
_HEADROOM = (MAX_CHUNK_BYTES // 8).bit_length()
"""Bits by which the sum of a chunk can exceed its largest product."""
_DIGIT = 0xFFFFFFFF


@inline
def _add_to_limbs(limbs: Pointer, value: Scalar) -> None:
    size = abs(value)
    place = where(size == 0, 0, exponent_of(size) - (52 + _LOWEST))
    digits = (size * power_of_two(-_LOWEST - place)).astype("int64")
    low, high = (digits & _DIGIT) << (place & 31), digits >> 32 << (place & 31)
    for offset, digit in enumerate((low & _DIGIT, (low >> 32) + (high & _DIGIT), high >> 32)):
        at = (place >> 5) + offset
        write(limbs, at, read(limbs, at) + where(value < 0, -digit, digit))


@subroutine
def add_exactly(
    limbs: Pointer, a: Pointer, b: Pointer, spare: Pointer, count: int, rounds: bool, tile: Tile
) -> float:
    """Of float64 rows. It overwrites `a`, and `spare` if a product `rounds`.

    Returns the rough sum. If that is inf or NaN it is right, and nothing has been added.
    """
    products, errors = by_steps(a, tile), by_steps(spare, tile)
    total = full(products, 0)
    for at in range(0, count, step_of(products)):
        left, right = load(products, at), load(by_steps(b, tile), at)
        if rounds:
            store(errors, at, fused_multiply_add(left, right, -(left * right)))
        store(products, at, left * right)
        total += left * right
    rough = float(reduce_sum(total))
    if math.isfinite(rough):
        _add_terms(limbs, products, count)
        _add_terms(limbs, errors, count if rounds else 0)
    return rough


@subroutine
def _add_terms(limbs: Pointer, terms: Pointer, count: int) -> None:
    sizes = full(terms, 0)
    for at in range(0, count, step_of(terms)):
        sizes = maximum(abs(load(terms, at)), sizes)
    while reduce_max(sizes) > 0:
        magic = 1.5 * power_of_two(exponent_of(reduce_max(sizes)) + _HEADROOM)
        total = sizes = full(terms, 0)
        for at in range(0, count, step_of(terms)):
            high = load(terms, at) + magic - magic
            rest = load(terms, at) - high
            store(terms, at, rest)
            total, sizes = total + high, maximum(abs(rest), sizes)
        _add_to_limbs(limbs, reduce_sum(total))


@compiled
def rounded_sum(limbs: Pointer, to_odd: int) -> float:
    return wide_to_float(limbs, LIMBS, to_odd) * 2.0**_LOWEST
