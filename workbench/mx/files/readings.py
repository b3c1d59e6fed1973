"""The formats that a pair of stored tensors can be, by their dtypes and shapes."""

import math
from typing import NamedTuple

from workbench.formats.blocks import FORMATS, MAX_BLOCK, MXFP4, Block, BlockFormat
from workbench.formats.orders import SCALE_ORDERS
from workbench.mx.files.containers import Stored
from workbench.mx.files.declarations import Declaration, UnreadableError
from workbench.mx.files.layouts import MODELOPT_EXPERTS, TORCHAO, Layout

_ITEM_BITS = {"F4": 4, "U32": 32}
_TYPED_ELEMENTS = {"F4": "E2M1", "I8": "E2M1", "F8_E4M3": "E4M3", "F8_E5M2": "E5M2"}


class Reading(NamedTuple):
    format: BlockFormat
    block: Block
    shape: tuple[int, ...]
    bits: int
    """That a code takes in the file: FP6 has 6, or a byte of its own."""
    is_transposed: bool = False


def readings_of(
    data: Stored, scales: Stored, layout: Layout, declared: Declaration | None
) -> list[Reading]:
    """All that the dtypes and shapes allow, and the file's metadata if it has `declared` one."""
    shape, table = data.shape, scales.shape
    if not shape or not table:
        return []
    item_bits, block = _ITEM_BITS.get(data.dtype, 8), declared.block if declared else None
    if layout.name == "gpt-oss" and shape[:-1] == table:  # Its last axis is one block of FP4.
        shape, block = (*shape[:-2], shape[-2] * shape[-1]), shape[-1] * item_bits // 4
    # ModelOpt packs the experts of Llama 4 and gpt-oss along K, and then stores them as [E, K, N].
    is_stacked = layout is MODELOPT_EXPERTS and len(shape) == len(table) == 3
    if is_transposed := is_stacked and shape[1] != table[1]:
        shape, table = ((each[0], each[2], each[1]) for each in (shape, table))

    readings = []
    for format in (FORMATS[each] for each in (declared.formats if declared else layout.formats)):
        for bits in _code_bits(format, layout, data, scales):
            k, spare = divmod(shape[-1] * item_bits, bits)
            implied = k // table[-1] if table[-1] else format.block
            is_allowed = _allows(format, implied, layout, data, scales)
            size = block or (implied if is_allowed else format.block)
            reading = Reading(format, size, (*shape[:-1], k), bits, is_transposed)
            if not spare and _fits(reading, table, bool(declared and declared.is_swizzled)):
                readings.append(reading)
    return readings


def _code_bits(format: BlockFormat, layout: Layout, data: Stored, scales: Stored) -> list[int]:
    """What a code of this format may take in the file; nothing, if a dtype rules it out."""
    element = format.element
    if format.has_float_scales or _TYPED_ELEMENTS.get(data.dtype, element.name) != element.name:
        return []
    if scales.dtype not in ("U8", f"F8_{format.scale.name}"):
        return []
    return [6, 8] if element.bits == 6 and layout.packs_fp6 else [8 // element.per_byte]


def _fits(reading: Reading, table: tuple[int, ...], is_swizzled: bool) -> bool:
    (*leading, k), block = reading.shape, reading.block
    if not 2 <= block <= MAX_BLOCK or block & (block - 1) or k % block:
        return False
    if not is_swizzled:
        return table == (*leading, k // block)
    # torchao shapes a tile of 128 × 4 as 32 × 16. The size alone would let a transpose pass.
    order, cols = SCALE_ORDERS["nvidia"], k // block
    tiled_rows, tiled_cols = order.padded(math.prod(leading[-1:]), cols)
    is_tiled = table == (*leading[:-1], tiled_rows // 4, tiled_cols * 4)
    return is_tiled and math.prod(table) == math.prod(order.padded(math.prod(leading), cols))


def _allows(format: BlockFormat, block: int, layout: Layout, data: Stored, scales: Stored) -> bool:
    """A block other than the format's own. Plain bytes would then fit almost any format, and a
    table in a device's order would pass for one of short blocks."""
    if layout is TORCHAO:
        return False
    if format is MXFP4:
        return data.dtype == "F4"
    return scales.dtype == "F8_E4M3" and block == 32  # ModelOpt's, for FP8 activations


def misfit(name: str, data: Stored, scales_name: str, scales: Stored) -> UnreadableError:
    shapes = (
        f"{name!r} is {data.dtype} {data.shape} and {scales_name!r} {scales.dtype} {scales.shape}"
    )
    return UnreadableError(
        f"{shapes}, which is not a scale for each block of any format; for scales in a device's "
        "order, use wb.mx.unswizzle_scales and wb.mx.MXTensor."
    )
