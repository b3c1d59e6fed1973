"""Layouts as MLIR, Triton, cubek, FlyDSL and the matrix instructions describe them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.lanes.layouts.layout import Layout
from workbench.lanes.shapes import (
    PADDING,
    Indices,
    Shape,
    ShapeLike,
    as_count,
    as_counts,
    as_shape,
    check_permutation,
    check_size,
    spell,
)

ROW, COL = 0, 1


class _Digit(NamedTuple):
    """One digit of a slot, lane or warp number, and the axis along which it steps."""

    of: str
    axis: int
    size: int


def distribute(shape: ShapeLike, per_lane: ShapeLike, *, lanes: int | None = None) -> Layout:
    """MLIR's distribution: each lane holds one block of `per_lane`, the last axis fastest.

    With more `lanes` than blocks, the blocks are dealt out again and so replicated.
    """
    shape, per_lane = as_shape("shape", shape), as_shape("per_lane", per_lane)
    if not divides(_per_axis("per_lane", per_lane, shape), shape):
        raise ValueError(
            f"per_lane = {spell(per_lane)} does not divide the shape {spell(shape)}; "
            "give each axis a size that divides it."
        )
    grid = [whole // part for whole, part in zip(shape, per_lane, strict=True)]
    blocks = math.prod(grid)
    lanes = blocks if lanes is None else as_count("lanes", lanes)
    if lanes % blocks:
        raise ValueError(
            f"lanes = {lanes} cannot hold the {blocks} blocks of {spell(per_lane)} in "
            f"{spell(shape)} evenly; pass a multiple of {blocks}."
        )
    check_size(lanes * math.prod(per_lane))
    order = range(len(shape))[::-1]
    digits = _digits("slot", per_lane, order) + _digits("lane", grid, order)
    elements = np.tile(_deal(shape, digits, order), (1, lanes // blocks, 1))
    return Layout(shape, elements, name="distributed")


def divides(per_lane: Shape, shape: Shape) -> bool:
    return len(per_lane) == len(shape) and not any(
        whole % part for whole, part in zip(shape, per_lane, strict=True)
    )


def blocked(
    shape: ShapeLike,
    size_per_thread: Sequence[int],
    threads_per_warp: Sequence[int],
    warps_per_cta: Sequence[int],
    order: Sequence[int],
) -> Layout:
    """Triton's blocked layout. `order` lists the axes from the fastest to the slowest.

    The pattern repeats over a larger tile and wraps around (replicates) over a smaller one.
    Where neither divides the other, the rest is padding, as under a masked load.
    """
    shape = as_shape("shape", shape)
    order = as_counts("order", order, least=0)
    check_permutation("order", order, len(shape))
    digits = [
        *_digits("slot", _per_axis("size_per_thread", size_per_thread, shape), order),
        *_digits("lane", _per_axis("threads_per_warp", threads_per_warp, shape), order),
        *_digits("warp", _per_axis("warps_per_cta", warps_per_cta, shape), order),
    ]
    return Layout(shape, _deal(shape, digits, order), name="blocked")


def linear(
    shape: ShapeLike,
    register: Sequence[Sequence[int]] = (),
    lane: Sequence[Sequence[int]] = (),
    warp: Sequence[Sequence[int]] = (),
) -> Layout:
    """Triton's linear layout: one basis, a coordinate an axis, for each bit of each number.

    A slot's coordinates are the xor of the bases of its set bits. A zero basis replicates.
    """
    shape = as_shape("shape", shape)
    if any(size & (size - 1) for size in shape):
        raise ValueError(f"shape = {spell(shape)} has no linear layout; use powers of two.")
    check_size(max(math.prod(shape), 2 ** (len(register) + len(lane) + len(warp))))
    elements = np.zeros(1, dtype=np.int64)
    for name, bases in (("register", register), ("lane", lane), ("warp", warp)):
        for bit, given in enumerate(bases):
            basis = as_counts(f"{name}[{bit}]", given, least=0)
            if len(basis) != len(shape) or any(np.greater_equal(basis, shape)):
                raise ValueError(
                    f"{name}[{bit}] = {basis} is not in a {spell(shape)} tile; "
                    "a basis has one coordinate an axis, each below that axis's size."
                )
            # With sizes that are powers of two, each coordinate is a bit field of the index.
            elements = np.concatenate([elements, elements ^ np.ravel_multi_index(basis, shape)])
    return Layout(shape, elements.reshape(2 ** len(warp), 2 ** len(lane), -1), name="linear")


def mma(
    shape: ShapeLike = (16, 8),
    warps_per_cta: Sequence[int] = (1, 1),
    *,
    wgmma_cols: int | None = None,
) -> Layout:
    """The accumulator of NVIDIA's m16n8k16, tiled over `shape` as Triton does.

    `wgmma_cols` gives instead that of Hopper's wgmma with that N, whose warps stack by rows.
    """
    shape = _matrix_shape(shape)
    cols = 8 if wgmma_cols is None else as_count("wgmma_cols", wgmma_cols)
    if cols % 8:
        raise ValueError(f"wgmma_cols = {cols} is no wgmma's width; pass a multiple of 8.")
    warp_order = (COL, ROW) if wgmma_cols is None else (ROW, COL)
    digits = [
        _Digit("slot", COL, 2),
        _Digit("lane", COL, 4),
        _Digit("lane", ROW, 8),
        _Digit("slot", ROW, 2),
        _Digit("slot", COL, cols // 8),
        *_digits("warp", _per_axis("warps_per_cta", warps_per_cta, shape), warp_order),
    ]
    name = "m16n8k16" if wgmma_cols is None else f"wgmma n{cols}"
    return Layout(shape, _deal(shape, digits, (COL, ROW)), name=f"{name} accumulator")


def mfma(
    shape: ShapeLike = (16, 16),
    warps_per_cta: Sequence[int] = (1, 1),
    *,
    size: int | None = None,
    transposed: bool = False,
) -> Layout:
    """The 32-bit accumulator of AMD's `size` × `size` MFMA, tiled over `shape` as Triton does.

    `size` is 16 or 32; by default 32 where each warp's share of the tile is that large.
    A lane holds runs of four down a column, or along a row when `transposed`.
    """
    shape = _matrix_shape(shape)
    warps = _per_axis("warps_per_cta", warps_per_cta, shape)
    if size is None:
        size = 32 if min(shape[ROW] // warps[ROW], shape[COL] // warps[COL]) >= 32 else 16
    if as_count("size", size) not in (16, 32):
        raise ValueError(f"size = {size} is not a supported MFMA; pass 16 or 32.")
    along, across = (COL, ROW) if transposed else (ROW, COL)
    digits = [
        _Digit("slot", along, 4),
        _Digit("lane", across, size),
        _Digit("lane", along, 64 // size),
        _Digit("slot", along, size * size // 256),
        *_digits("warp", warps, (COL, ROW)),
    ]
    return Layout(shape, _deal(shape, digits, (COL, ROW)), name=f"MFMA-{size} accumulator")


def fragment(shape: ShapeLike, *, lanes: int = 32, split_rows: bool = False) -> Layout:
    """cubek's whitebox fragment: a lane holds a run of one row, or with `split_rows` of two."""
    shape = _matrix_shape(shape)
    lanes = as_count("lanes", lanes)
    rows_a_lane = 2 if split_rows else 1
    row_groups, odd = divmod(shape[ROW], rows_a_lane)
    if odd or lanes % row_groups or shape[COL] % (lanes // row_groups):
        raise ValueError(
            f"shape = {spell(shape)} makes no fragment of {rows_a_lane} row(s) a lane on {lanes} "
            "lanes; the rows must divide among the lanes, and a row among its lanes."
        )
    lanes_a_row = lanes // row_groups
    digits = [
        _Digit("slot", COL, shape[COL] // lanes_a_row),
        _Digit("lane", COL, lanes_a_row),
        _Digit("lane", ROW, row_groups),
        _Digit("slot", ROW, rows_a_lane),
    ]
    name = "split-row fragment" if split_rows else "contiguous fragment"
    return Layout(shape, _deal(shape, digits, (COL, ROW)), name=name)


def row_mapping(cols: int, width: int = 1, *, lanes: int = 64, threads: int = 256) -> Layout:
    """FlyDSL's row: a block of `threads` strides over it, `width` adjacent elements at a time.

    The scalar mapping (`width` 1) masks its tail. A vector mapping needs whole strides.
    """
    cols, width = as_count("cols", cols), as_count("width", width)
    lanes, threads = as_count("lanes", lanes), as_count("threads", threads)
    if threads % lanes:
        raise ValueError(f"threads = {threads} is not whole warps; pass a multiple of {lanes}.")
    if width > 1 and cols % (threads * width):
        raise ValueError(
            f"cols = {cols} is not a multiple of threads × width = {threads * width}; "
            "use width = 1, the masked scalar mapping."
        )
    padded = -(-cols // threads) * threads
    elements = blocked(padded, [width], [lanes], [threads // lanes], [0]).elements()
    masked = np.where(elements < cols, elements, PADDING).reshape(threads // lanes, lanes, -1)
    return Layout(cols, masked, name="scalar row" if width == 1 else f"{width}-wide vector row")


def _matrix_shape(shape: ShapeLike) -> Shape:
    if len(sizes := as_shape("shape", shape)) != 2:
        raise ValueError(f"shape = {spell(sizes)} is not a matrix; pass (rows, cols).")
    return sizes


def _per_axis(name: str, given: Sequence[int], shape: Shape) -> Shape:
    if len(sizes := as_counts(name, given)) != len(shape):
        raise ValueError(f"{name} = {sizes} does not fit {spell(shape)}; give one size an axis.")
    return sizes


def _digits(of: str, sizes: Sequence[int], order: Sequence[int]) -> list[_Digit]:
    return [_Digit(of, axis, sizes[axis]) for axis in order]


def _deal(shape: Shape, digits: list[_Digit], repeat_order: Sequence[int]) -> Indices:
    """The [warps, lanes, slots] elements of a pattern, repeated in slots until it covers `shape`.

    Digits come least significant first, both within their number and along their axis.
    """
    pattern = [math.prod(d.size for d in digits if d.axis == axis) for axis in range(len(shape))]
    repeats = [-(-size // extent) for size, extent in zip(shape, pattern, strict=True)]
    digits = digits + _digits("slot", repeats, repeat_order)
    counts = {
        of: math.prod(d.size for d in digits if d.of == of) for of in ("warp", "lane", "slot")
    }
    check_size(math.prod(counts.values()))

    numbers = dict(zip(counts, np.indices(list(counts.values()), sparse=True), strict=True))
    coordinates = [np.zeros((1, 1, 1), dtype=np.int64) for _ in shape]
    strides = [1] * len(shape)
    for of, axis, size in digits:
        numbers[of], digit = np.divmod(numbers[of], size)
        coordinates[axis] = coordinates[axis] + digit * strides[axis]
        strides[axis] *= size

    elements = np.zeros(list(counts.values()), dtype=np.int64)
    inside = np.ones(elements.shape, dtype=bool)
    for coordinate, size, extent in zip(coordinates, shape, pattern, strict=True):
        if extent % size:
            inside &= coordinate < size
        elements = elements * size + coordinate % size
    return np.where(inside, elements, PADDING)
