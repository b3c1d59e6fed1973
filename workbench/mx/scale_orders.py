"""Put scale bytes into a GPU's order, and back."""

import math
from collections.abc import Sequence

import torch

from workbench.arguments import require_choice
from workbench.formats.blocks import MICROSCALED
from workbench.formats.orders import SCALE_ORDERS, ScaleOrder
from workbench.kernels.cpu.runtime import fork_safe
from workbench.mx.parts import Bytes, as_bytes, checked_sizes

_SCALE_DTYPES = [each.scale.dtype_name for each in MICROSCALED.values()]


@fork_safe
def swizzle_scales(scales: Bytes, order: str) -> torch.Tensor:
    """Scales [..., rows, K/block] as uint8 [..., bytes] in a device's order, padded with zeros.

    `order` is "nvidia", "gfx950_16x16" or "gfx950_32x32".
    """
    layout, table = _order(order), as_bytes("scales", scales, *_SCALE_DTYPES)
    if table.ndim < 2:
        raise ValueError(f"scales has shape {tuple(table.shape)}; pass [..., rows, K/block].")
    rows, cols = table.shape[-2:]
    height, width = layout.padded(rows, cols)
    table = torch.nn.functional.pad(table, (0, width - cols, 0, height - rows))
    return table.flatten(-2)[..., layout.sources(rows, cols).to(table.device)]


@fork_safe
def unswizzle_scales(buffer: Bytes, order: str, shape: Sequence[int]) -> torch.Tensor:
    """Undo `swizzle_scales`, into uint8 of `shape`, [..., rows, K/block]. Padding is dropped."""
    layout, stored = _order(order), as_bytes("buffer", buffer, *_SCALE_DTYPES)
    size = checked_sizes(shape)
    if len(size) < 2:
        raise ValueError(f"shape = {size} is no matrix; pass (..., rows, K/block).")
    *batch, rows, cols = size
    height, width = layout.padded(rows, cols)
    if stored.numel() != (wanted := math.prod(batch) * height * width):
        raise ValueError(
            f"buffer has {stored.numel()} bytes, but shape = {size} takes {wanted} in the {order} "
            f"order, which pads a table to {height} × {width}; check shape and order."
        )
    return stored.reshape(*batch, height * width)[..., layout.offsets(rows, cols).to(stored.device)]


def _order(order: str) -> ScaleOrder:
    require_choice("order", order, SCALE_ORDERS)
    return SCALE_ORDERS[order]
