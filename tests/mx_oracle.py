"""MXFP4 in Python's exact fractions. It shares nothing with the product."""

import math
from fractions import Fraction

import torch

import workbench as wb

SIZES = [0, Fraction(1, 2), 1, Fraction(3, 2), 2, 3, 4, 6]
VALUES = [*SIZES, *(-size for size in SIZES)]
FORMATS = {
    torch.float64: (53, -1022, 1024),
    torch.float32: (24, -126, 128),
    torch.float16: (11, -14, 16),
    torch.bfloat16: (8, -126, 128),
}


def random_operand(shape, low=120, high=134, block=32):
    *leading, k = shape
    data = torch.randint(0, 256, (*leading, k // 2), dtype=torch.uint8)
    scales = torch.randint(low, high + 1, (*leading, k // block), dtype=torch.uint8)
    return wb.mx.MXTensor(data, scales, block)


def from_terms(terms):
    """One row, with a block for each (scale byte, first code)."""
    data = torch.zeros(1, 16 * len(terms), dtype=torch.uint8)
    data[0, ::16] = torch.tensor([code for _, code in terms])
    return wb.mx.MXTensor(data, torch.tensor([[byte for byte, _ in terms]], dtype=torch.uint8))


def rows_of(operand):
    rows = []
    for index, data in enumerate(operand.data.tolist()):
        codes = [byte >> shift & 15 for byte in data for shift in (0, 4)][: operand.shape[-1]]
        scales = [127] * len(codes) if operand.scales is None else operand.scales[index].tolist()
        # In units of 2^-128, as integers, which Python adds faster than fractions.
        values = [int(2 * VALUES[c]) << scales[at // operand.block] for at, c in enumerate(codes)]
        rows.append(None if 255 in scales else values)
    return rows


def rounded(value, dtype):
    digits, min_exponent, overflow = FORMATS[dtype]
    if value == 0:
        return 0.0
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, min_exponent) - digits + 1)
    size = round(size / step) * step
    return math.copysign(math.inf if size >= 2**overflow else float(size), -1 if value < 0 else 1)


def exact_gemm(a, b, dtype=torch.float64):
    def entry(left, right):
        if left is None or right is None:
            return math.nan
        return rounded(
            Fraction(sum(x * y for x, y in zip(left, right, strict=True)), 2**256), dtype
        )

    columns = rows_of(b)
    table = [[entry(left, right) for right in columns] for left in rows_of(a)]
    return torch.tensor(table, dtype=torch.float64).to(dtype)


def assert_same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(result.isnan(), expected.isnan())
    result, expected = (each.masked_fill(each.isnan(), 0) for each in (result, expected))
    assert torch.equal(result, expected)
    assert torch.equal(result.signbit(), expected.signbit())
