"""Tell which block a table of float scales belongs to."""

import math

from workbench.formats.blocks import FORMATS, WHOLE, Block, BlockFormat, table_shape, tile_of
from workbench.formats.elements import INT8
from workbench.mx.files.containers import Container, Stored
from workbench.mx.files.declarations import Config, Declaration, UnreadableError
from workbench.mx.files.layouts import TORCHAO, Layout, layouts_of

_FORMATS = {
    "F8_E4M3": FORMATS["fp8_e4m3"],
    "F8_E5M2": FORMATS["fp8_e5m2"],
    "F8_E4M3FNUZ": FORMATS["fp8_e4m3fnuz"],
    "I8": FORMATS["int8"],
}
_FLOATS = ("F32", "F16", "BF16")
_SQUARES = [(side, side) for side in (128, 64, 32)]
_UNDECLARED = [(WHOLE, WHOLE), (1, WHOLE), *_SQUARES, *((1, side) for side in (128, 64, 32, 16))]
"""Any other block needs a config. A transposed table would pass for one of oblong blocks."""


def float_layout(container: Container, name: str) -> tuple[Layout, BlockFormat] | None:
    """For 8-bit elements under floats, or under an E8M0 byte for each square tile."""
    data = container[name]
    if not (format := _FORMATS.get(data.dtype)) or not data.shape:
        return None
    for layout in layouts_of(container, name):
        scales = container[layout.stem(name) + layout.scales]
        is_e8m0 = scales.dtype == "F8_E8M0" or (scales.dtype, layout.name) == ("U8", "deepseek")
        is_tiled = is_e8m0 and format.element != INT8 and scales.shape[:-1] != data.shape[:-1]
        is_tiled = is_tiled and any(table_shape(x, data.shape) == scales.shape for x in _SQUARES)
        if layout is not TORCHAO and (scales.dtype in _FLOATS or is_tiled):
            return layout, format
    return None


def block_of(
    names: tuple[str, str],
    container: Container,
    format: BlockFormat,
    declared: Declaration | None,
    config: Config,
    is_named: bool,
) -> Block:
    """`names` are the elements' and the scales'. `is_named` says that the caller gave `format`."""
    data, scales = (container[each] for each in names)
    told = [declared.block] if declared and declared.block else config.float_blocks(format)
    if format.element == INT8 and not told and not is_named:
        raise UnreadableError(
            f"{names[0]!r} is I8 and {names[1]!r} is {scales.dtype}, so it may hold int8 or pairs "
            'of 4-bit codes; put its config.json beside it, or pass format="int8" if you know.'
        )
    fitting = [each for each in told or _UNDECLARED if _fits(each, data, scales)]
    if fitting and (not told or len({tile_of(each, data.shape) for each in fitting}) == 1):
        return fitting[0]
    shapes = f"{names[0]!r} has shape {data.shape} and {names[1]!r} {scales.shape}"
    source = declared.source if declared and declared.block else "config.json"
    if fitting:
        problem = f"which fits several of the blocks in {source}, {fitting}"
    elif told:
        needs = " or ".join(f"{each} needs {table_shape(each, data.shape)}" for each in told)
        problem = f"which fits no block in {source}: {needs}"
    else:
        problem = "which fits no block by tensor, by row, along a row or square"
    raise UnreadableError(f"{shapes}, {problem}; give the parts and their block to wb.mx.MXTensor.")


def _fits(block: Block, data: Stored, scales: Stored) -> bool:
    """A table may lack its last axes where they are 1."""
    wanted, count = table_shape(block, data.shape), len(scales.shape)
    if block == (WHOLE, WHOLE) and math.prod(scales.shape) == 1:
        return True
    is_whole = all(side == WHOLE for side in block[2 - (len(wanted) - count) :])
    return scales.shape == wanted[:count] and count >= len(wanted) - 2 and is_whole
