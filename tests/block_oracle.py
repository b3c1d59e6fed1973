"""Every format by gfloat's tables, and their products in Python's exact fractions."""

import math
from fractions import Fraction

import gfloat
import torch
from gfloat import formats

import workbench as wb
from tests.mx_oracle import rounded

E8M0, E4M3 = formats.format_info_ocp_e8m0, formats.format_info_ocp_e4m3
BLOCK_FORMATS = {  # element, scale, block
    "mxfp4": (formats.format_info_ocp_e2m1, E8M0, 32),
    "nvfp4": (formats.format_info_ocp_e2m1, E4M3, 16),
    "mxfp8_e4m3": (E4M3, E8M0, 32),
    "mxfp8_e5m2": (formats.format_info_ocp_e5m2, E8M0, 32),
    "mxfp6_e2m3": (formats.format_info_ocp_e2m3, E8M0, 32),
    "mxfp6_e3m2": (formats.format_info_ocp_e3m2, E8M0, 32),
}
PLAIN = [
    *(torch.bfloat16, torch.float16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
]
KINDS = [*BLOCK_FORMATS, *PLAIN]
FLOAT_SCALED = {
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "int8": torch.int8,
}
_UNIT = 170  # Every value is a multiple of 2^-170.


_TABLES = {}


def table(info):
    if info.name not in _TABLES:
        values = [gfloat.decode_float(info, code).fval for code in range(2**info.k)]
        _TABLES[info.name] = torch.tensor(values, dtype=torch.float64)
    return _TABLES[info.name]


def pack(codes, format):
    is_fp4 = BLOCK_FORMATS[format][0].k == 4
    return (codes[..., ::2] | codes[..., 1::2] << 4 if is_fp4 else codes).byte()


def values_of(operand):
    """float64, without the tensor scale."""
    if isinstance(operand, torch.Tensor):
        return operand.double()
    if dtype := FLOAT_SCALED.get(operand.format.name):
        rows, cols = (
            torch.arange(size) // (size if side == -1 else side)
            for size, side in zip(operand.shape[-2:], operand.block, strict=True)
        )
        return operand.data.view(dtype).double() * operand.scales[..., rows[:, None], cols]
    element, scale, _ = BLOCK_FORMATS[operand.format.name]
    codes = operand.data.long()
    if element.k == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., : operand.shape[-1]]
    if operand.scales is None:
        return table(element)[codes]
    return table(element)[codes] * table(scale)[operand.scales.long()].repeat_interleave(
        operand.block, -1
    )


def any_finite(kind, shape, spread=254, block=None):
    """Any finite codes, under any finite scales that lie within `spread` binades."""

    def draw(values, shape):
        usable = values.isfinite().nonzero().flatten()
        return usable[torch.randint(len(usable), shape)]

    if dtype := FLOAT_SCALED.get(kind):
        codes = draw(torch.arange(256).byte().view(dtype).double(), shape).byte()
        sides = zip(shape[-2:], block or (1, 128), strict=True)
        size = (*shape[:-2], *(1 if side == -1 else math.ceil(n / side) for n, side in sides))
        exponents = (torch.rand(size) - 0.5) * spread - 14 * (spread > 250) * torch.rand(size)
        scales = exponents.double().exp2() * (torch.rand(size) - 0.2).sign()
        return wb.mx.MXTensor(codes, scales.float(), block or (1, 128), format=kind)
    if kind in PLAIN:
        every = torch.arange(256**kind.itemsize)
        every = every.to(torch.uint8 if kind.itemsize == 1 else torch.int16)
        values = every.view(kind).double()
        far = (values != 0) & (values.abs().log2().abs() > spread / 2 + 1)
        return every[draw(values.masked_fill(far, math.nan), shape)].view(kind)
    element, scale, own = BLOCK_FORMATS[kind]
    block, values = block or own, table(scale)
    near = values if spread == 254 else values.where(values.log2().abs() <= spread / 2, math.nan)
    scales = draw(near, (*shape[:-1], shape[-1] // block)).byte()
    return wb.mx.MXTensor(pack(draw(table(element), shape), kind), scales, block, format=kind)


def quantized(kind, x):
    return x.to(kind) if kind in PLAIN else wb.mx.quantize(x, format=kind)


def exact_sums(a, b):
    """A Fraction for each output, or a float where a row holds inf or NaN."""

    def rows(operand):
        return [
            (row, [int(math.ldexp(x, _UNIT)) for x in row] if math.isfinite(sum(row)) else None)
            for row in values_of(operand).tolist()
        ]

    def entry(left, right):
        is_finite = left[1] is not None and right[1] is not None
        total = sum(x * y for x, y in zip(left[is_finite], right[is_finite], strict=True))
        return Fraction(total, 4**_UNIT) if is_finite else total

    columns = rows(b)
    return [[entry(left, right) for right in columns] for left in rows(a)]


def rounded_table(sums, dtype):
    rows = [[x if isinstance(x, float) else rounded(x, dtype) for x in row] for row in sums]
    return torch.tensor(rows, dtype=torch.float64).to(dtype)
