"""Block formats: small numbers along K, and a scale for each block of them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from workbench.arguments import as_integer, require_choice
from workbench.formats.elements import E2M1, E2M3, E3M2, E4M3, E4M3FNUZ, E5M2, INT8, ElementFormat
from workbench.formats.scales import (
    E4M3_SCALE,
    E8M0_SCALE,
    F32_SCALE,
    FLOAT_RECIPES,
    RECIPES,
    SCALE_RULES,
    ScaleFormat,
)

MAX_BLOCK = 1 << 24
WHOLE = -1
"""The side of a block that spans its axis."""
USUAL_BLOCKS = ((1, 128), (128, 128), (1, WHOLE), (WHOLE, WHOLE))

Block: TypeAlias = Any
"""Under a scale byte, an int: a length along K. Under a float scale, (rows, columns)."""


@dataclass(frozen=True)
class BlockFormat:
    name: str
    element: ElementFormat
    block: Block = 32
    scale: ScaleFormat = E8M0_SCALE

    @property
    def has_tensor_scale(self) -> bool:
        """A scale with a mantissa has a short range, which one float32 for the tensor extends."""
        return self.scale.element is not None

    @property
    def has_float_scales(self) -> bool:
        return self.scale.is_float32

    @property
    def scale_rules(self) -> tuple[str, ...]:
        """The first is the default."""
        if self.has_float_scales:
            return tuple(FLOAT_RECIPES)
        return tuple(RECIPES if self.has_tensor_scale else SCALE_RULES)

    def __str__(self) -> str:
        return self.name


FORMATS = {
    each.name: each
    for each in (
        BlockFormat("mxfp4", E2M1),
        BlockFormat("nvfp4", E2M1, block=16, scale=E4M3_SCALE),
        BlockFormat("mxfp8_e4m3", E4M3),
        BlockFormat("mxfp8_e5m2", E5M2),
        BlockFormat("mxfp6_e2m3", E2M3),
        BlockFormat("mxfp6_e3m2", E3M2),
        BlockFormat("fp8_e4m3", E4M3, block=(1, 128), scale=F32_SCALE),
        BlockFormat("fp8_e5m2", E5M2, block=(1, 128), scale=F32_SCALE),
        BlockFormat("fp8_e4m3fnuz", E4M3FNUZ, block=(1, 128), scale=F32_SCALE),
        BlockFormat("int8", INT8, block=(1, 128), scale=F32_SCALE),
    )
}
MICROSCALED = {name: each for name, each in FORMATS.items() if not each.has_float_scales}
MXFP4 = FORMATS["mxfp4"]


def checked_format(format: str | BlockFormat, name: str = "format") -> BlockFormat:
    if isinstance(format, BlockFormat):
        return format
    if isinstance(format, dict):  # as `dataclasses.asdict` leaves an MXTensor's
        format = next((each.name for each in FORMATS.values() if asdict(each) == format), format)
    require_choice(name, format, FORMATS)
    return FORMATS[format]


def checked_block(block: object, name: str = "block") -> int:
    size = as_integer(name, block, "use a power of two such as 32")
    if size < 0:
        raise ValueError(f"{name} = {size} is negative; use a power of two such as 32.")
    if not 2 <= size <= MAX_BLOCK or size & (size - 1):
        raise ValueError(f"{name} = {size} is not a power of two from 2 to 2^24; 32 is usual.")
    return size


def block_for(format: BlockFormat, block: object) -> Block:
    """In the form that `format` keeps it. A length n is the pair (1, n), and None its own block."""
    if block is None:
        return format.block
    pair = block if isinstance(block, tuple | list) else (1, block)
    if len(pair) != 2:
        raise ValueError(f"block = {block!r} has {len(pair)} sides; pass (rows, columns).")
    if not format.has_float_scales:
        if pair[0] != 1:
            raise ValueError(
                f"block = {block!r} spans rows, which the blocks of {format} do not; pass a length "
                'such as 32, or a format with float scales, such as "fp8_e4m3".'
            )
        return checked_block(pair[1])
    sides = tuple(as_integer("block", side, "pass a pair such as (128, 128)") for side in pair)
    if not all(side == WHOLE or 1 <= side <= MAX_BLOCK for side in sides):
        raise ValueError(
            f"block = {block!r} has a side that is not from 1 to 2^24; -1 is a whole axis."
        )
    return sides


def tile_of(block: Block, shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns that a whole block covers in a tensor of `shape`."""
    if isinstance(block, int):
        return 1, block
    height, width = (
        max(1, size if side == WHOLE else min(side, size))
        for side, size in zip(block, (1, *shape)[-2:], strict=True)
    )
    return height, width


def table_shape(block: Block, shape: Sequence[int]) -> tuple[int, ...]:
    """That of the scales. A block at an edge may be partial."""
    counts = zip((1, *shape)[-2:], tile_of(block, shape), strict=True)
    return (*shape[:-2], *(math.ceil(size / side) for size, side in counts))[-len(shape) :]


def check_whole_blocks(k: int, block: int, name: str = "block") -> None:
    if 0 < k < block:
        raise ValueError(f"K = {k} is below {name} = {block}; pad the last axis to {block}.")
    if k % block:
        raise ValueError(
            f"K = {k} is not a multiple of {name} = {block}; pad the last axis to {k + -k % block}."
        )
