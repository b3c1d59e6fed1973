"""The orders in which GPUs' matrix instructions want their scale bytes."""

import math
from dataclasses import dataclass

import torch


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
