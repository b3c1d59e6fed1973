"""Read TTGIR's register layouts, which say what each thread holds of a tile."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np

from workbench import lanes
from workbench.emulator.ir.nodes import Type

Fields = dict[str, Any]


def fields_of(tile: Type) -> Fields:
    """The layout's attributes, with its name under "kind". A type without a layout has none."""
    text = re.sub(r"#\w+\.(\w+)<\{", r'{kind = "\1", ', tile.layout or "{}").replace("}>", "}")
    fields: Fields = json.loads(re.sub(r"(\w+) =", r'"\1":', text))
    return fields


@lru_cache(maxsize=64)
def layout_of(tile: Type) -> lanes.Layout | None:
    """Return None where `wb.lanes` has no model, as for dot operands and for several CTAs."""
    return _build(tile.shape, fields_of(tile))


def _without_copies(parent: lanes.Layout, shape: tuple[int, ...]) -> lanes.Layout:
    """In a slice, no thread holds an element twice."""
    elements = parent.elements().reshape(parent.warps, parent.lanes, -1)
    _, slots = np.unique(elements[0, 0], return_index=True)
    return lanes.Layout(shape, elements[..., np.sort(slots)])


def _build(shape: tuple[int, ...], fields: Fields) -> lanes.Layout | None:
    if fields.keys() & {"CGALayout", "CTAsPerCGA", "tilesPerWarp"} or fields.get("block"):
        return None
    kind, warps = fields.get("kind"), fields.get("warpsPerCTA", ())
    if kind == "slice":  # It is what is left of its parent after a reduction along one axis.
        axis, whole = fields["dim"], fields["parent"]
        for basis in (x for part in ("register", "lane", "warp") for x in whole.get(part, ())):
            basis[axis] = 0
        parent = _build((*shape[:axis], 1, *shape[axis:]), whole)
        return parent and _without_copies(parent, shape)
    if kind == "linear":
        parts = [fields[part] for part in ("register", "lane", "warp")]
        if any(
            x >= size
            for part in parts
            for basis in part
            for x, size in zip(basis, shape, strict=True)
        ):
            return None  # It is the layout of a larger tile, to which this one is broadcast.
        return lanes.linear(shape, *parts)
    if kind == "blocked":
        per_thread, per_warp = fields["sizePerThread"], fields["threadsPerWarp"]
        return lanes.blocked(shape, per_thread, per_warp, warps, fields["order"])
    if kind not in ("nvidia_mma", "amd_mfma") or len(shape) != 2:
        return None
    rows, cols = fields["instrShape"][:2]
    if kind == "nvidia_mma":
        return lanes.mma(shape, warps, wgmma_cols=cols if fields["versionMajor"] == 3 else None)
    if rows != cols or rows < 16 or fields.get("elementBitWidth", 32) != 32:
        return None
    return lanes.mfma(shape, warps, size=rows, transposed=fields["isTransposed"])
