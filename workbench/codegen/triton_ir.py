"""Read the loaded and stored tiles and the layouts from Triton's IR."""

import json
import math
import re
from typing import Any, NamedTuple

from workbench import lanes

_ACCESS = re.compile(r"tt\.(load|store) .*: (?:tensor<([\dx]+)x)?!tt\.ptr<[a-z]+(\d+)")
_LOADING = re.compile(r"tt\.load |buffer_load|async_copy_global")
_DEFINITION = re.compile(r"^(#\w+) = #ttg\.(blocked|linear|nvidia_mma|amd_mfma)<\{(.*)\}>", re.M)
_TILE = re.compile(r"tensor<([\dx]+)x[^,\s]+, (#\w+)>")


class Tile(NamedTuple):
    elements: int
    element_bits: int


def accessed_tiles(ttir: str, role: str) -> list[Tile]:
    return [
        Tile(math.prod(_shape(shape or "1")), max(int(bits), 8))
        for access, shape, bits in _ACCESS.findall(ttir)
        if access == role
    ]


def scaled_dot_formats(ttir: str) -> set[str]:
    """The operands' formats, of each `tl.dot_scaled` that has an FP4 one."""
    pairs = re.findall(r"tt\.dot_scaled.* lhs = (\w+) rhs = (\w+)", ttir)
    return {name for pair in pairs if "e2m1" in pair for name in pair}


def layouts(ttgir: str) -> tuple[lanes.Layout, ...]:
    """Each register layout on the largest tile that has it, those of loads first."""
    definitions = {alias: (kind, fields) for alias, kind, fields in _DEFINITION.findall(ttgir)}
    largest: dict[str, tuple[int, ...]] = {}
    for line in sorted(ttgir.splitlines(), key=lambda line: not _LOADING.search(line)):
        for shape, alias in _TILE.findall(line):
            largest[alias] = max(largest.get(alias, ()), _shape(shape), key=_size)
    built = []
    for alias, shape in largest.items():
        if alias in definitions:
            kind, fields = definitions[alias]
            as_json = "{" + re.sub(r"(\w+) =", r'"\1":', fields) + "}"
            built.append(_build(kind, shape, json.loads(as_json)))
    return tuple(layout for layout in built if layout is not None)


def _build(kind: str, shape: tuple[int, ...], fields: dict[str, Any]) -> lanes.Layout | None:
    """None for what `wb.lanes` does not model: several CTAs, batches and unusual MFMA tiles."""
    if fields.keys() & {"CGALayout", "CTAsPerCGA", "tilesPerWarp"} or fields.get("block"):
        return None
    if kind == "linear":
        return lanes.linear(shape, fields["register"], fields["lane"], fields["warp"])
    warps = fields["warpsPerCTA"]
    if kind == "blocked":
        per_thread, per_warp = fields["sizePerThread"], fields["threadsPerWarp"]
        return lanes.blocked(shape, per_thread, per_warp, warps, fields["order"])
    rows, cols = fields["instrShape"][:2]
    if len(shape) != 2:
        return None
    if kind == "nvidia_mma":
        return lanes.mma(shape, warps, wgmma_cols=cols if fields["versionMajor"] == 3 else None)
    if rows != cols or rows < 16 or fields.get("elementBitWidth", 32) != 32:
        return None
    return lanes.mfma(shape, warps, size=rows, transposed=fields["isTransposed"])


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def _size(shape: tuple[int, ...]) -> tuple[int, int]:
    return len(shape), math.prod(shape)
