"""Choose the exact GEMM's kernels for a shape, and cut the work into tasks."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ..gemm_shared.output import OUTPUTS
from ..runtime import Launch, Workspace, kernel
from ..simd import Access, ByteDot
from . import thin
from .config import GemmConfig
from .layout import GROUP, GROUP_BYTES, Tile
from .multiply import multiply, scratch_sizes
from .packing import pack_a
from .strips import Groups, Strip, cut, tiles_of, whole_products

_U8, _I32, _I64 = Access("uint8"), Access("int32"), Access("int64")
_MAX_INT32 = 2**31 - 1
_MAX_FOLDED_K = 1 << 17  # Folded products are 64 times as large, and their sum must fit int32.
_MAX_THIN_K = 1 << 18  # A's rows take two bytes of scratch an element.

Gemm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int], None]
"""Takes A's data and scales, B's, the output, and the address of an epilogue's table or 0.

The operands are contiguous uint8 CPU tensors, [..., rows, whole groups] and [..., rows, blocks].
"""


class Side(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    blocks: int
    block: int


@lru_cache(maxsize=64)
def plan(
    a: Side,
    b: Side,
    k: int,
    dtype: torch.dtype,
    table: tuple[int, ...],
    threads: int,
    config: GemmConfig,
    groups: Groups | None = None,
) -> Gemm:
    """`a @ b.T`, where a code is worth `table[code] / 2`. No group may be empty."""
    planner = _Planner(a, b, k, dtype, table, threads, config)
    products = whole_products(a.batch, b.batch, a.rows, groups)
    may_be_thin = a.block == b.block == GROUP and config.isa.vector_bits // 4 <= k <= _MAX_THIN_K
    is_thin = (Strip(*products.T).rows < config.min_rows_to_pack) & may_be_thin
    if is_thin.all():
        return planner.thin(products)
    tiled = planner.tiled(products[~is_thin])
    if not is_thin.any():
        return tiled
    thin_ones = planner.thin(products[is_thin])

    def both(*arguments: Any) -> None:
        tiled(*arguments)
        thin_ones(*arguments)

    return both


class _Planner:
    def __init__(
        self,
        a: Side,
        b: Side,
        k: int,
        dtype: torch.dtype,
        table: tuple[int, ...],
        threads: int,
        config: GemmConfig,
    ) -> None:
        self._a, self._b, self._k, self._config = a, b, k, config
        self._subgroup, self._most_threads = min(a.block, b.block, GROUP), threads
        self._tile = Tile(
            dot=ByteDot(config.isa),
            table=table,
            rows=config.tile_rows,
            registers=config.tile_registers,
            shifted_rows=config.shifted_rows,
            chunk_subgroups=config.chunk_subgroups,
        )
        self._shared: dict[str, Any] = {
            "m": a.rows,
            "n": b.rows,
            "out_kind": OUTPUTS.index(str(dtype).removeprefix("torch.")),
            "itemsize": dtype.itemsize,
        }

    def _threads(self, strips: np.ndarray) -> int:
        rows = int(tiles_of(strips, self._tile.rows).sum()) * self._tile.rows
        wanted = rows * self._b.rows * self._k // self._config.products_per_thread
        return max(1, min(self._most_threads, wanted))

    def thin(self, strips: np.ndarray) -> Gemm:
        tile, config = self._tile, self._config
        steps = math.ceil(self._k / (8 * tile.dot.lanes))
        largest_sum = steps * 8 * tile.largest**2
        in_int32 = config.narrowest_accumulator in ("folded", "int32")
        columns_per_task = tile.columns * config.max_panels_per_task
        bytes_in = dict.fromkeys(("a_data", "a_scales", "b_data", "b_scales", "out"), _U8)
        launch = kernel(thin.multiply_thin, **bytes_in, strips=_I64, tile=tile).bind(
            tasks=len(strips) * math.ceil(self._b.rows / columns_per_task),
            threads=self._threads(strips),
            strips=strips,
            scratch_bytes=sum(thin.scratch_sizes(int(Strip(*strips.T).rows.max()), steps, tile)),
            blocks=self._k // GROUP,
            columns_per_task=columns_per_task,
            int32_spread=(_MAX_INT32 // largest_sum).bit_length() - 1 if in_int32 else -1,
            **self._shared,
        )
        return lambda a_data, a_scales, b_data, b_scales, out, epilogue: launch(
            a_data=a_data,
            a_scales=a_scales,
            b_data=b_data,
            b_scales=b_scales,
            out=out,
            epilogue=epilogue,
        )

    def tiled(self, products: np.ndarray) -> Gemm:
        a, tile, threads = self._a, self._tile, self._threads(products)
        strips, to_pack = cut(products, tile.rows, self._tiles_per_task(products, threads))
        all_tiles = int(tiles_of(to_pack, tile.rows).sum())
        workspace = Workspace(
            packed_a=all_tiles * (self._k // GROUP) * tile.a_words * 4,
            a_shifts=all_tiles * (self._k // self._subgroup) * tile.rows * 4,
            a_bases=math.prod(a.batch) * a.rows,
            a_spreads=all_tiles,
        )
        packing = self._packing(workspace, to_pack, threads)
        multiplying = self._multiplying(workspace, strips, threads)

        def run(
            a_data: Any, a_scales: Any, b_data: Any, b_scales: Any, out: Any, epilogue: int
        ) -> None:
            memory = workspace.allocate()
            packing(data=a_data, scales=a_scales, workspace=memory)
            multiplying(
                b_data=b_data, b_scales=b_scales, out=out, workspace=memory, epilogue=epilogue
            )
            workspace.give_back(memory)

        return run

    def _tiles_per_task(self, products: np.ndarray, threads: int) -> int:
        tile, config = self._tile, self._config
        tiles = int(tiles_of(products, tile.rows).sum()) * math.ceil(self._b.rows / tile.columns)
        fitting = tiles // (config.tasks_per_thread * threads)
        return min(max(fitting, config.min_tiles_per_task), config.max_tiles_per_task)

    def _packing(self, workspace: Workspace, strips: np.ndarray, threads: int) -> Launch:
        tile = self._tile
        per_task = math.ceil(self._config.packing_elements_per_task / (tile.rows * self._k))
        tasks_per_strip = math.ceil(tiles_of(strips, tile.rows).max() / per_task)
        bytes_in = dict.fromkeys(("data", "scales", "bases", "spreads"), _U8)
        return kernel(pack_a, **bytes_in, packed=_I32, shifts=_I32, strips=_I64, tile=tile).bind(
            tasks=len(strips) * tasks_per_strip,
            threads=threads,
            bases=workspace["a_bases"],
            spreads=workspace["a_spreads"],
            packed=workspace["packed_a"],
            shifts=workspace["a_shifts"],
            strips=strips,
            tasks_per_strip=tasks_per_strip,
            tiles_per_task=per_task,
            max_fold=self._max_fold(tile.a_fold),
            **self._along_k(self._a),
        )

    def _multiplying(self, workspace: Workspace, strips: np.ndarray, threads: int) -> Launch:
        tile, config = self._tile, self._config
        tiles_per_task = int(tiles_of(strips, tile.rows).max())
        panels = math.ceil(self._b.rows / tile.columns)
        spare_panels = len(strips) * panels // (config.tasks_per_thread * threads)
        columns_per_task = tile.columns * min(max(spare_panels, 1), config.max_panels_per_task)
        tasks = len(strips) * math.ceil(self._b.rows / columns_per_task)

        # For each subgroup of a group, the bytes that belong to it.
        masks = np.eye(GROUP // self._subgroup, dtype=np.uint8).repeat(self._subgroup // 2, 1) * 255
        chosen = kernel(
            multiply,
            **dict.fromkeys(("a_bases", "a_spreads", "b_data", "b_scales", "out"), _U8),
            **dict.fromkeys(("packed_a", "a_shifts", "masks"), _I32),
            strips=_I64,
            tile=tile,
        )
        parts: dict[str, Any] = {
            name: workspace[name] for name in ("packed_a", "a_shifts", "a_bases", "a_spreads")
        }
        return chosen.bind(
            tasks=tasks,
            threads=threads,
            all_tasks=tasks,
            shares=threads,
            strips=strips,
            scratch_bytes=sum(scratch_sizes(tiles_per_task, tile)),
            **parts,
            masks=masks,
            **self._along_k(self._b),
            tiles_per_task=tiles_per_task,
            columns_per_task=columns_per_task,
            max_a_fold=self._max_fold(tile.a_fold),
            max_b_fold=self._max_fold(tile.b_fold),
            **self._accumulator_limits(),
            **self._shared,
        )

    def _along_k(self, side: Side) -> dict[str, int]:
        return {
            "subgroups": self._k // self._subgroup,
            "log2_per_group": (GROUP // self._subgroup).bit_length() - 1,
            "blocks": side.blocks,
            "block_bytes": min(side.block * GROUP_BYTES // GROUP, self._k // 2),
            "log2_per_block": (side.block // self._subgroup).bit_length() - 1,
        }

    def _max_fold(self, fold: int) -> int:
        """A is packed a group at a time, so a group of several blocks cannot take their shifts."""
        if self._config.narrowest_accumulator != "folded":
            return -1
        return fold if self._subgroup == GROUP and self._k <= _MAX_FOLDED_K else 0

    def _accumulator_limits(self) -> dict[str, int]:
        largest_product, narrowest = self._tile.largest**2, self._config.narrowest_accumulator
        int32_subgroups = _MAX_INT32 // (largest_product * GROUP)
        float64_spread = 53 - (largest_product * self._k).bit_length()
        return {
            "int32_subgroups": int32_subgroups if narrowest in ("folded", "int32") else 0,
            "float64_spread": float64_spread if narrowest != "wide" else -1,
        }
