"""The orders in which GPUs' matrix instructions want their scale bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from workbench.mx.tensor import Bytes, as_bytes, checked_sizes


@dataclass(frozen=True)
class ScaleOrder:
    """Tiles follow each other by rows. In a tile, the row and the column are split into digits,
    most significant first, and `digits` lists those in the order in which they are stored."""

    row_digits: tuple[int, ...]
    col_digits: tuple[int, ...]
    digits: tuple[int, ...]

    def padded(self, rows: int, cols: int) -> tuple[int, int]:
        return rows + -rows % math.prod(self.row_digits), cols + -cols % math.prod(self.col_digits)

    def sources(self, rows: int, cols: int) -> torch.Tensor:
        """For each stored byte, its row-major index in the padded table."""
        rows, cols = self.padded(rows, cols)
        height, width = math.prod(self.row_digits), math.prod(self.col_digits)
        table = torch.arange(rows * cols).reshape(rows // height, height, cols // width, width)
        tiles = table.transpose(1, 2).reshape(-1, *self.row_digits, *self.col_digits)
        return tiles.permute(0, *(1 + digit for digit in self.digits)).flatten()

    def offsets(self, rows: int, cols: int) -> torch.Tensor:
        """Where each scale is stored."""
        sources = self.sources(rows, cols)
        offsets = torch.empty_like(sources).scatter_(0, sources, torch.arange(len(sources)))
        return offsets.reshape(self.padded(rows, cols))[:rows, :cols]


SCALE_ORDERS = {
    "nvidia": ScaleOrder((4, 32), (4,), digits=(1, 0, 2)),
    "gfx950_16x16": ScaleOrder((2, 16), (2, 4), digits=(3, 1, 2, 0)),
    "gfx950_32x32": ScaleOrder((32,), (4, 2), digits=(2, 0, 1)),
}


def swizzle_scales(scales: Bytes, order: str) -> torch.Tensor:
    """Scales [..., rows, K/block] as uint8 [..., bytes] in a device's order, padded with zeros.

    `order` is "nvidia", "gfx950_16x16" or "gfx950_32x32".
    """
    layout, table = _order(order), as_bytes("scales", scales, torch.float8_e8m0fnu)
    if table.ndim < 2:
        raise ValueError(f"scales has shape {tuple(table.shape)}; pass [..., rows, K/block].")
    rows, cols = table.shape[-2:]
    height, width = layout.padded(rows, cols)
    table = torch.nn.functional.pad(table, (0, width - cols, 0, height - rows))
    return table.flatten(-2)[..., layout.sources(rows, cols).to(table.device)]


def unswizzle_scales(buffer: Bytes, order: str, shape: Sequence[int]) -> torch.Tensor:
    """Undo `swizzle_scales`, into uint8 of `shape`, [..., rows, K/block]. Padding is dropped."""
    layout, stored = _order(order), as_bytes("buffer", buffer, torch.float8_e8m0fnu)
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
    if not isinstance(order, str) or order not in SCALE_ORDERS:
        raise ValueError(f"order = {order!r} is unknown; use {', '.join(SCALE_ORDERS)}.")
    return SCALE_ORDERS[order]
