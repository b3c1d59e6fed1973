"""Read and check the shapes and counts that layouts are made from."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.arguments import as_integer

Indices = NDArray[np.int64]
Shape = tuple[int, ...]
ShapeLike = Sequence[int] | int | str

PADDING = -1
"""In place of an element, for a slot that holds none."""
SECTOR_BYTES = 32
MAX_SLOTS = 2**24
"""The most slots, over all its lanes, that a layout may have."""

_VECTOR_TYPE = re.compile(r"vector<((?:\d+x)*)([a-z]\w*)>", re.ASCII)
_SIZES = re.compile(r"\d+(?:x\d+)*", re.ASCII)


def as_count(name: str, value: Any, *, least: int = 1) -> int:
    if (number := as_integer(name, value)) < least:
        raise ValueError(f"{name} = {number} is too small; pass {least} or more.")
    return number


def as_counts(name: str, values: Any, *, least: int = 1) -> tuple[int, ...]:
    """A tuple from a sequence of integers, or from a single one."""
    try:
        items = list(values)
    except TypeError:
        return (as_count(name, values, least=least),)
    return tuple(as_count(f"{name}[{i}]", item, least=least) for i, item in enumerate(items))


def as_shape(name: str, shape: ShapeLike) -> Shape:
    """A shape from a tuple, from `32x4` or from MLIR's `vector<32x4xf32>`."""
    if not isinstance(shape, str):
        return as_counts(name, shape)
    text = _compact(shape)
    if vector := _VECTOR_TYPE.fullmatch(text):
        text = vector[1]
    elif not _SIZES.fullmatch(text):
        raise ValueError(
            f"{name} = {shape!r} is not a shape of fixed size; "
            "write it as (32, 4) or 'vector<32x4xf32>'."
        )
    return as_counts(name, [int(size) for size in text.split("x") if size])


def element_type(shape: ShapeLike) -> str | None:
    """The `f32` of `vector<4xf32>`; None where the shape is spelled without one."""
    vector = _VECTOR_TYPE.fullmatch(_compact(shape)) if isinstance(shape, str) else None
    return vector[2] if vector else None


def _compact(text: str) -> str:
    return "".join(text.split()).replace("×", "x")


def as_axis(name: str, axis: int, rank: int) -> int:
    if as_count(name, axis, least=-rank) >= rank:
        raise ValueError(f"{name} = {axis} is out of range for rank {rank}; pass a smaller axis.")
    return int(axis) % rank


def check_permutation(name: str, axes: Sequence[int], rank: int) -> None:
    if sorted(axes) != list(range(rank)):
        raise ValueError(
            f"{name} = {tuple(axes)} is not an order of {rank} axes; "
            f"name each of {tuple(range(rank))} once."
        )


def check_size(slots: int) -> None:
    if slots > MAX_SLOTS:
        raise ValueError(
            f"A layout of {slots:,} slots is past the limit of {MAX_SLOTS:,}; "
            "describe the tile of one block, not the whole tensor."
        )


def spell(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
