"""Layouts held against Triton's own layout engine, which takes only powers of two."""

import itertools
import random

import numpy as np
import pytest

from workbench import lanes

libtriton = pytest.importorskip("triton._C.libtriton")
gluon = pytest.importorskip("triton.experimental.gluon.language")


@pytest.fixture(scope="module")
def engine():
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)

    def to_bases(layout, shape):
        builder = libtriton.gluon_ir.GluonOpBuilder(context)
        return builder.to_linear_layout(layout._to_ir(builder), list(shape))

    return to_bases


def owner_map(bases):
    """[threads, slots] row-major indices, worked out one bit at a time."""
    every_basis = bases.reg_bases + bases.lane_bases + bases.warp_bases
    numbers = np.arange(2 ** len(every_basis))
    coordinates = np.zeros((len(bases.shape), len(numbers)), dtype=int)
    for bit, basis in enumerate(every_basis):
        coordinates ^= np.outer(basis, numbers >> bit & 1)
    return np.ravel_multi_index(coordinates, bases.shape).reshape(-1, 2 ** len(bases.reg_bases))


def assert_same(layout, bases):
    np.testing.assert_array_equal(layout.elements(), owner_map(bases))
    assert layout == lanes.linear(bases.shape, bases.reg_bases, bases.lane_bases, bases.warp_bases)


def random_blocked(seed):
    draw = random.Random(seed)
    rank = draw.randint(1, 3)

    def split(bits):
        axes = [draw.randrange(rank) for _ in range(bits)]
        return [2 ** axes.count(axis) for axis in range(rank)]

    sizes = [split(draw.randint(*bits)) for bits in [(0, 12), (0, 3), (5, 6), (0, 3)]]
    return *sizes, draw.sample(range(rank), rank)


def test_blocked_of_any_rank_repeated_or_replicated(engine):
    for shape, *pattern in map(random_blocked, range(300)):
        assert_same(lanes.blocked(shape, *pattern), engine(gluon.BlockedLayout(*pattern), shape))


def test_slices_of_blocked(engine):
    for seed, (shape, *pattern) in enumerate(map(random_blocked, range(200))):
        if len(shape) > 1:
            axis = seed % len(shape)
            theirs = gluon.SliceLayout(axis, gluon.BlockedLayout(*pattern))
            bases = engine(theirs, shape[:axis] + shape[axis + 1 :])
            assert_same(lanes.blocked(shape, *pattern).sliced(axis), bases)


SHAPES = [(16, 8), (16, 16), (32, 32), (64, 128), (256, 64), (8, 4)]
WARPS = [[1, 1], [2, 2], [4, 1], [4, 2], [1, 4]]


def test_nvidia_m16n8k16_accumulator(engine):
    for shape, warps in itertools.product(SHAPES, WARPS):
        theirs = gluon.NVMMADistributedLayout([2, 0], warps, [16, 8])
        assert_same(lanes.mma(shape, warps), engine(theirs, shape))


@pytest.mark.parametrize("cols", [8, 32, 128])
def test_nvidia_wgmma_accumulator(engine, cols):
    for shape, warps in itertools.product(SHAPES, [[4, 1], [4, 2], [8, 1]]):
        theirs = gluon.NVMMADistributedLayout([3, 0], warps, [16, cols, 16])
        assert_same(lanes.mma(shape, warps, wgmma_cols=cols), engine(theirs, shape))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [16, 32])
def test_amd_mfma_accumulator(engine, size, transposed):
    for shape, warps in itertools.product(SHAPES, WARPS):
        theirs = gluon.amd.AMDMFMALayout(3, [size, size, 256 // size], transposed, warps)
        ours = lanes.mfma(shape, warps, size=size, transposed=transposed)
        assert_same(ours, engine(theirs, shape))
