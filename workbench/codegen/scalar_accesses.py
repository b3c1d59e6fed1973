"""Find scalar accesses, and their cause, by compiling again as if the arguments were otherwise."""

from functools import cache
from typing import Any, NamedTuple

import torch

from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import DTYPES
from workbench.instructions import Role, by_width
from workbench.triton_support.assembly import ATOMIC, read_instructions
from workbench.triton_support.launch import Launch
from workbench.triton_support.recompiling import Change, recompiled

_SHARE_WORTH_A_WARNING = 0.25
_MOST_SUSPECTS = 16  # Each costs a compilation.


class Tile(NamedTuple):
    elements: int
    element_bits: int


def scalar_access_warning(launch: Launch) -> str | None:
    """Warn of the loads or, where those are vectors, of the stores. They mostly share a cause."""
    if launch.kernel.starts_at != "ttir" or launch.kernel.function is None:
        return None
    return _warning_of(launch, "load") or _warning_of(launch, "store")


def _warning_of(launch: Launch, role: Role) -> str | None:
    pointers = [op.operand_types[0] for op in read(launch.kernel, "ttir").named(f"tt.{role}")]
    tiles = [Tile(x.size, 8 * DTYPES[x.pointee].itemsize) for x in pointers if x.pointee in DTYPES]
    # A reduction's few results are rightly stored one a thread.
    blocks = [tile for tile in tiles if tile.elements > (1 if role == "load" else launch.threads)]
    if not blocks:
        return None
    # An access as wide as any other tile's element may well be a vector of narrower ones.
    largest = max(blocks, key=lambda tile: tile.elements * tile.element_bits)
    narrowest = max(blocks, key=lambda tile: (-tile.element_bits, tile.elements))
    lone_values = len(tiles) - len(blocks)
    warnings = (_warning(launch, role, tile, lone_values) for tile in (largest, narrowest))
    return next(filter(None, warnings), None)


def _warning(launch: Launch, role: Role, tile: Tile, lone_values: int) -> str | None:
    def scalar_share(compiled: Any) -> float:
        widths = by_width((x for x in read_instructions(compiled.asm) if x.kind != ATOMIC), role)
        scalar = max(widths.get(tile.element_bits, 0) - lone_values, 0) * tile.element_bits
        return scalar / max(sum(bits * count for bits, count in widths.items()), 1)

    if (share := scalar_share(launch.compiled)) < _SHARE_WORTH_A_WARNING:
        return None
    finding = f"Scalar {role}s: {tile.element_bits} bits, one element, at a time."
    if tile.elements <= launch.threads:
        return (
            f"{finding} A tile of {tile.elements} elements gives {launch.threads} threads no more "
            "than one each; use a larger block or fewer warps."
        )

    @cache
    def share_if(changes: frozenset[tuple[str, str]]) -> float:
        aligned = tuple(sorted(name for name, change in changes if change == "aligned"))
        ones = tuple(sorted((name, 1) for name, change in changes if change == "one"))
        changed = recompiled(launch, Change(aligned, ones))
        return scalar_share(changed.compiled) if changed else share

    # Start from every change that might help, and drop each that turns out not to be needed.
    alignments, strides = _suspects(launch)
    for changes in (
        alignments,
        *([*alignments, stride] for stride in strides),
        alignments + strides,
    ):
        needed = frozenset(changes)
        if needed and (best := share_if(needed)) < share:
            for change in changes:
                if len(needed) > 1 and share_if(needed - {change}) <= best:
                    needed -= {change}
            reasons = [_explain(launch, *change) for change in changes if change in needed]
            return f"{finding} They would be vectors, but {', and '.join(reasons)}."
    return f"{finding} No pointer or integer argument explains it; see the indices and masks."


def _suspects(launch: Launch) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Arguments not known to be multiples of 16, and integers that look like strides."""
    free = launch.variables
    tensors = {name: value for name, value in free.items() if isinstance(value, torch.Tensor)}
    integers = {name: value for name, value in free.items() if type(value) is int}
    inner_strides = {tensor.stride(-1) for tensor in tensors.values() if tensor.ndim}
    alignments = [(name, "aligned") for name in tensors | integers if name not in launch.aligned]
    strides = [
        (name, "one")
        for name, value in integers.items()
        if value in inner_strides and name in launch.arguments  # A tuple's member cannot be fixed.
    ]
    return alignments[:_MOST_SUSPECTS], strides[:_MOST_SUSPECTS]


def _explain(launch: Launch, name: str, change: str) -> str:
    value = launch.variables[name]
    is_tensor = isinstance(value, torch.Tensor)
    remainder = (value.data_ptr() if is_tensor else value) % 16
    if change == "one" and value != 1:
        return f"{name} = {value} is a stride other than 1"
    if change == "one" or remainder == 0:
        return f"{name} is excluded from specialization"
    if is_tensor:
        return f"{name} points {remainder} bytes past a 16-byte boundary"
    return f"{name} = {value} is not a multiple of 16"
