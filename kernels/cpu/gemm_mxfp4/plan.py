"""Plan and launch the exact GEMM's three kernels."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..runtime import Launch, Workspace, kernel
from ..simd import Access, ByteDot
from .config import GemmConfig
from .layout import GROUP, Tile
from .multiply import multiply, scratch_sizes
from .output import OUTPUTS
from .packing import pack_a
from .ranges import scale_ranges

_U8, _I32, _I64 = Access("uint8"), Access("int32"), Access("int64")


class Operand(NamedTuple):
    """Contiguous uint8 CPU tensors, [..., rows, whole groups] and [..., rows, blocks]."""

    data: torch.Tensor
    scales: torch.Tensor
    block: int


class _Side(NamedTuple):
    batches: int
    rows: int
    blocks: int
    block: int


def exact_gemm(
    a: Operand,
    b: Operand,
    batch_pairs: torch.Tensor,
    out: torch.Tensor,
    table: tuple[int, ...],
    threads: int,
    config: GemmConfig,
) -> None:
    """`out[i] = a[p] @ b[q].T` for `p, q = batch_pairs[i]`; a code is worth `table[code] / 2`."""
    batches, k = batch_pairs.shape[0], 2 * a.data.shape[-1]
    plan = _plan(_side(a), _side(b), batches, k, out.dtype, table, threads, config)
    workspace = plan.workspace.allocate()
    plan.ranges_of_a(data=a.data, scales=a.scales, workspace=workspace)
    plan.ranges_of_b(data=b.data, scales=b.scales, workspace=workspace)
    plan.pack_a(data=a.data, scales=a.scales, workspace=workspace)
    plan.multiply(
        b_data=b.data, b_scales=b.scales, batch_pairs=batch_pairs, out=out, workspace=workspace
    )


def _side(operand: Operand) -> _Side:
    *batch, rows, blocks = operand.scales.shape
    return _Side(math.prod(batch), rows, blocks, operand.block)


class _Plan:
    def __init__(
        self,
        a: _Side,
        b: _Side,
        batches: int,
        k: int,
        dtype: torch.dtype,
        table: tuple[int, ...],
        threads: int,
        config: GemmConfig,
    ) -> None:
        self._k, self._config, self._subgroup = k, config, min(a.block, b.block, GROUP)
        products = batches * a.rows * b.rows * k
        self._threads = max(1, min(threads, products // config.products_per_thread))
        self._tile = tile = Tile(
            dot=ByteDot(config.isa),
            table=table,
            rows=config.tile_rows,
            registers=config.tile_registers,
            chunk_subgroups=config.chunk_subgroups,
        )
        all_tiles = a.batches * math.ceil(a.rows / tile.rows)
        self.workspace = Workspace(
            packed_a=all_tiles * (k // GROUP) * tile.a_words * 4,
            a_shifts=all_tiles * (k // self._subgroup) * tile.rows * 4,
            a_bases=a.batches * a.rows,
            a_spreads=a.batches * a.rows,
            b_bases=b.batches * b.rows,
            b_spreads=b.batches * b.rows,
        )
        self.ranges_of_a, self.ranges_of_b = self._ranges("a", a), self._ranges("b", b)
        self.pack_a = self._packing(a, all_tiles)
        self.multiply = self._multiplying(a, b, batches, dtype)

    def _ranges(self, name: str, side: _Side) -> Launch:
        rows = side.batches * side.rows
        per_task = math.ceil(self._config.packing_elements_per_task / self._k)
        chosen = kernel(scale_ranges, data=_U8, scales=Access("uint8", 16), bases=_U8, spreads=_U8)
        return chosen.bind(
            tasks=math.ceil(rows / per_task),
            threads=self._threads,
            bases=self.workspace[f"{name}_bases"],
            spreads=self.workspace[f"{name}_spreads"],
            rows=rows,
            rows_per_task=per_task,
            row_bytes=self._k // 2,
            blocks=side.blocks,
            block_bytes=min(side.block, self._k) // 2,
        )

    def _packing(self, a: _Side, all_tiles: int) -> Launch:
        tile, workspace = self._tile, self.workspace
        per_task = math.ceil(self._config.packing_elements_per_task / (tile.rows * self._k))
        bytes_in = dict.fromkeys(("data", "scales", "bases", "spreads"), _U8)
        return kernel(pack_a, **bytes_in, packed=_I32, shifts=_I32, tile=tile).bind(
            tasks=math.ceil(all_tiles / per_task),
            threads=self._threads,
            bases=workspace["a_bases"],
            spreads=workspace["a_spreads"],
            packed=workspace["packed_a"],
            shifts=workspace["a_shifts"],
            all_tiles=all_tiles,
            tiles_per_task=per_task,
            rows=a.rows,
            **self._along_k(a),
        )

    def _multiplying(self, a: _Side, b: _Side, batches: int, dtype: torch.dtype) -> Launch:
        tile, config = self._tile, self._config
        tiles, panels = math.ceil(a.rows / tile.rows), math.ceil(b.rows / tile.columns)
        fitting = config.packed_a_bytes_per_task // (tile.rows * self._k)
        most_tiles = min(max(fitting, config.min_tiles_per_task), config.max_tiles_per_task)
        tiles_per_task = math.ceil(tiles / math.ceil(tiles / most_tiles))
        row_tasks = batches * math.ceil(tiles / tiles_per_task)
        spare_panels = row_tasks * panels // (config.tasks_per_thread * self._threads)
        columns_per_task = tile.columns * min(max(spare_panels, 1), config.max_panels_per_task)

        # For each subgroup of a group, the bytes that belong to it.
        masks = np.eye(GROUP // self._subgroup, dtype=np.uint8).repeat(self._subgroup // 2, 1) * 255
        ranges = "a_bases", "a_spreads", "b_bases", "b_spreads"
        chosen = kernel(
            multiply,
            **dict.fromkeys((*ranges, "b_data", "b_scales", "out"), _U8),
            **dict.fromkeys(("packed_a", "a_shifts", "masks"), _I32),
            batch_pairs=_I64,
            tile=tile,
        )
        return chosen.bind(
            tasks=row_tasks * math.ceil(b.rows / columns_per_task),
            threads=self._threads,
            scratch_bytes=sum(scratch_sizes(tiles_per_task, tile)),
            **{name: self.workspace[name] for name in ("packed_a", "a_shifts", *ranges)},
            masks=masks,
            m=a.rows,
            n=b.rows,
            **self._along_k(b),
            tiles_per_task=tiles_per_task,
            columns_per_task=columns_per_task,
            **self._accumulator_limits(),
            out_kind=OUTPUTS.index(str(dtype).removeprefix("torch.")),
            itemsize=dtype.itemsize,
        )

    def _along_k(self, side: _Side) -> dict[str, int]:
        return {
            "subgroups": self._k // self._subgroup,
            "log2_per_group": (GROUP // self._subgroup).bit_length() - 1,
            "blocks": side.blocks,
            "log2_per_block": (side.block // self._subgroup).bit_length() - 1,
        }

    def _accumulator_limits(self) -> dict[str, int]:
        largest_product, narrowest = max(self._tile.table) ** 2, self._config.narrowest_accumulator
        int32_subgroups = (2**31 - 1) // (largest_product * GROUP)
        float64_spread = 53 - (largest_product * self._k).bit_length()
        return {
            "int32_subgroups": int32_subgroups if narrowest == "int32" else 0,
            "float64_spread": float64_spread if narrowest != "wide" else -1,
        }


_plan = lru_cache(maxsize=256)(_Plan)
