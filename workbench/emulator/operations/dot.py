"""Matrix products, in IEEE arithmetic: `input_precision` rounds nothing here."""

import numpy as np

from workbench.emulator.executor.floats import E2M1, decode, encode, is_float
from workbench.emulator.executor.ttir import Operation, Type
from workbench.emulator.executor.values import Array, as_unsigned, whole_tile
from workbench.emulator.operations.registry import Run, UnsupportedError, operation

_SCALED_ELEMENTS = {0: "f8E4M3FN", 1: "f8E5M2", 4: "e2m1", 5: "bf16", 6: "f16"}
_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


@operation("tt.dot")
def _dot(op: Operation) -> Run:
    left, right, total = op.operand_types

    def floats(a: Array, b: Array, c: Array) -> Array:
        a = whole_tile(decode(a, left.element), left.shape)
        b = whole_tile(decode(b, right.element), right.shape)
        return encode(_plus(a @ b, decode(c, total.element)), total.element)

    def integers(a: Array, b: Array, c: Array) -> Array:
        a = whole_tile(a.astype(np.float64), left.shape)  # Sums of products of bytes are exact.
        b = whole_tile(b.astype(np.float64), right.shape)
        return _plus((a @ b).astype(np.int64).astype(c.dtype), c)

    if not is_float(left.element) and left.element != "i8":
        raise UnsupportedError(f"tl.dot on {left.element}")
    return floats if is_float(left.element) else integers


def _plus(product: Array, c: Array) -> Array:
    return np.add(product, c, out=product if len(c) <= len(product) else None)


@operation("tt.dot_scaled")
def _dot_scaled(op: Operation) -> Run:
    formats = [_SCALED_ELEMENTS.get(op.integer(f"{side}_elem_type")) for side in "ab"]
    if None in formats:
        raise UnsupportedError("tl.dot_scaled on six-bit floats")
    along_k = [op.attributes.get(f"{side}_k_pack") != "false" for side in ("lhs", "rhs")]
    has_scale = op.integers("operandSegmentSizes")[3:]
    types = op.operand_types

    def run(*operands: Array) -> Array:
        tiles = [whole_tile(x, kind.shape) for x, kind in zip(operands, types, strict=True)]
        scales = zip(tiles[3:], types[3:], strict=True)
        sides = []
        for side, codes in enumerate((tiles[0], tiles[1].mT)):  # Both are now [rows, K].
            values = _elements(codes, str(formats[side]), -1 if along_k[side] else -2)
            sides.append(_scaled(values, *next(scales)) if has_scale[side] else values)
        return encode(sides[0] @ sides[1].mT + decode(tiles[2], types[2].element), types[2].element)

    return run


def _elements(codes: Array, element: str, packed_axis: int) -> Array:
    if element != "e2m1":
        return decode(codes, element).astype(np.float64)
    shape = list(codes.shape)
    shape[packed_axis] *= 2
    nibbles = np.stack([codes & 15, as_unsigned(codes) >> 4], packed_axis).reshape(shape)
    return E2M1.values.astype(np.float64)[nibbles]


def _scaled(values: Array, scales: Array, kind: Type) -> Array:
    factors = _E8M0[as_unsigned(scales)] if kind.element == "i8" else decode(scales, kind.element)
    factors = factors.reshape(len(factors), *[1] * (values.ndim - factors.ndim), *kind.shape)
    return values * np.repeat(factors, values.shape[-1] // factors.shape[-1], -1)  # type: ignore[no-any-return]
