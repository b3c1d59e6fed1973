"""A table of float32 scales, with one for each block of rows by columns."""

from numbers import Real

import numpy as np
import torch

from workbench.formats.blocks import (
    USUAL_BLOCKS,
    WHOLE,
    Block,
    BlockFormat,
    block_for,
    table_shape,
    tile_of,
)
from workbench.mx.parts import as_narrow_tensor

_NARROWER = (torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def checked_table(
    scales: object, block: object, format: BlockFormat, data: torch.Tensor
) -> tuple[torch.Tensor, Block]:
    """The scales as float32 in the table's shape, and the block. Without one, the shape tells."""
    table, shape = _as_float32(scales, format, data.device), tuple(data.shape)
    if table.ndim == 0:
        table = table.to(data.device)
    if block is None and table.numel() == 1:
        block = WHOLE, WHOLE
    fitting = [each for each in USUAL_BLOCKS if table_shape(each, shape) == table.shape]
    if block is None and not fitting and table.shape == shape[:-1]:
        block = 1, WHOLE
    chosen = fitting[0] if block is None and fitting else block_for(format, block)
    wanted = table_shape(chosen, shape)
    if table.numel() == 1 and set(wanted[-2:]) == {1}:
        return table.reshape(()).expand(wanted), chosen
    # Libraries keep the scales of rows as [N], [N, 1] or [1, N].
    if [size for size in table.shape if size != 1] == [size for size in wanted if size != 1]:
        return table.reshape(wanted), chosen
    advice = "check block, and cut off any padding"
    if table.ndim > 1 and table.mT.shape == wanted:
        advice = "if they are stored transposed, pass scales.mT"
    elif fitting:
        advice = f"they fit block = {fitting[0]}"
    raise ValueError(
        f"scales has shape {tuple(table.shape)}, but {shape} {format} values in blocks of "
        f"{chosen} need {wanted}; {advice}."
    )


def by_row(table: torch.Tensor, block: Block, shape: tuple[int, ...]) -> torch.Tensor:
    """The table with a row for each of the tensor's."""
    height = tile_of(block, shape)[0]
    return table if height == 1 else table.repeat_interleave(height, -2)[..., : shape[-2], :]


def by_element(table: torch.Tensor, block: Block, shape: tuple[int, ...]) -> torch.Tensor:
    """The table in a shape that broadcasts against the tensor's."""
    if table.shape[-1] > 1:
        table = table.repeat_interleave(tile_of(block, shape)[1], -1)[..., : shape[-1]]
    return table if table.ndim == 1 or table.shape[-2] == 1 else by_row(table, block, shape)


def largest_in_blocks(values: torch.Tensor, block: Block) -> torch.Tensor:
    """A table of each block's maximum, which is NaN if any of its values is."""
    if not values.numel():
        return values.new_zeros(table_shape(block, values.shape))
    for axis, side in zip((-2, -1), tile_of(block, values.shape), strict=True):
        if side > 1:
            size = values.shape[axis]
            whole, rest = values.split([size - size % side, size % side], axis)
            values = whole.unflatten(axis, (size // side, side)).amax(axis)
            if size % side:
                values = torch.cat([values, rest.amax(axis, keepdim=True)], axis)
    return values


def _as_float32(scales: object, format: BlockFormat, device: torch.device) -> torch.Tensor:
    if isinstance(scales, Real | np.floating) and not isinstance(scales, bool):
        return torch.tensor(float(scales), dtype=torch.float32, device=device)
    table = as_narrow_tensor("scales", scales).detach()
    if table.dtype == torch.float32 or table.dtype in _NARROWER:
        return table.float()
    advice = "Round them as your kernel does, with .float()."
    if not table.is_floating_point():
        advice = "If they are E8M0 bytes, use .view(torch.float8_e8m0fnu)."
    raise TypeError(f"scales has dtype {table.dtype}, but those of {format} are float32. {advice}")
