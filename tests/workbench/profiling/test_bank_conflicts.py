"""Conflicts are read from the emitted addresses. Gluon's counter derives them from the layouts."""

import itertools

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import workbench as wb
from tests.profile_checks import tritons_conflicts
from workbench.profiling.gpu.shared import costs_by_place

REGISTERS = [
    gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]),
    gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1]),
    gl.BlockedLayout([1, 2], [16, 2], [2, 2], [1, 0]),
    gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]),
    gl.BlockedLayout([4, 1], [4, 8], [1, 4], [0, 1]),
    gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8]),
]
BY_ONES = (1, 1, 32)
SHARED = [(1, 1, 1), BY_ONES, (4, 2, 4), (8, 1, 8)]


@gluon.jit
def through_shared(x_ptr, FIRST: gl.constexpr, SECOND: gl.constexpr, SHARED: gl.constexpr):
    rows = gl.arange(0, 32, gl.SliceLayout(1, FIRST))[:, None]
    cols = gl.arange(0, 64, gl.SliceLayout(0, FIRST))[None, :]
    x = gl.load(x_ptr + rows * 64 + cols)
    memory = gl.allocate_shared_memory(x.dtype, [32, 64], SHARED, x)
    y = memory.load(SECOND)
    rows = gl.arange(0, 32, gl.SliceLayout(1, SECOND))[:, None]
    cols = gl.arange(0, 64, gl.SliceLayout(0, SECOND))[None, :]
    gl.store(x_ptr + rows * 64 + cols, y)


def ways_by_both(swizzle, dtype):
    x, ours, theirs = torch.empty(32, 64, dtype=dtype, device="meta"), [], []
    shared = gl.SwizzledSharedLayout(*swizzle, [1, 0])
    for first, second in itertools.islice(itertools.pairwise(REGISTERS), 0, None, 2):
        (code,) = wb.inspect(through_shared[(1,)], x, first, second, shared, target="sm_80")
        kernel = code._launch.kernel
        costs = costs_by_place(kernel)
        for op, ways in tritons_conflicts(kernel).items():
            ours.append(costs[op.inlined_at, op.name != "ttg.local_load"].ways)
            theirs.append(ways)
    assert len(ours) == len(REGISTERS)
    return ours, theirs


@pytest.mark.parametrize(
    ("swizzle", "dtype"),
    [*((x, torch.float32) for x in SHARED), *((x, torch.float16) for x in SHARED if x != BY_ONES)],
)
def test_as_many_lanes_meet_on_a_bank_as_triton_counts(swizzle, dtype):
    ours, theirs = ways_by_both(swizzle, dtype)
    assert ours == theirs
    assert max(ours) > 1


def test_two_halves_of_one_bank_in_different_rows_conflict():
    """Down a column, lane r reads half number r of row r. Lanes 0 and 1 so want different words of
    bank 0, which takes two turns. Triton's counter takes each half for a bank of its own."""
    assert ways_by_both(BY_ONES, torch.float16)[0][1] == 2
