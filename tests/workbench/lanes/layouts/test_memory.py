from collections import Counter

import numpy as np
import pytest
import torch

from workbench import lanes


@pytest.mark.parametrize(("dtype", "width"), [("f32", 4), (torch.bfloat16, 8), (np.float16, 8)])
@pytest.mark.parametrize("count", [32, 64])
def test_scalar_and_vector_loads_touch_the_same_sectors(dtype, width, count):
    scalar = lanes.memory_access(lanes.row_mapping(2048, lanes=count), dtype)
    vector = lanes.memory_access(lanes.row_mapping(2048, width, lanes=count), dtype)
    assert (scalar.vector_bits, vector.vector_bits) == (128 // width, 128)
    assert scalar.sectors == vector.sectors == 2048 * (16 // width) // 32
    assert scalar.loads == width * vector.loads == 2048 // count
    assert scalar.efficiency == vector.efficiency == 1
    assert scalar.bank_conflicts == vector.bank_conflicts == 0


def test_a_column_read_conflicts_until_the_rows_are_padded():
    row_a_lane = lanes.distribute((32, 32), (1, 32))
    plain = lanes.memory_access(row_a_lane, "f32", vector_bits=32)
    assert (plain.loads, plain.sectors, plain.efficiency) == (32, 1024, 1 / 8)
    assert (plain.conflict_ways, plain.bank_conflicts) == (32, 32 * 31)
    padded = lanes.memory_access(row_a_lane, "f32", row_stride=33)
    assert (padded.vector_bits, padded.conflict_ways) == (32, 1)
    assert lanes.memory_access(row_a_lane, "f32").conflict_ways == 8
    assert lanes.memory_access(row_a_lane, "f32", row_stride=36).conflict_ways == 1


def test_lanes_that_read_one_word_share_it():
    access = lanes.memory_access(lanes.distribute(1, 1, lanes=32), "f32")
    assert (access.loads, access.sectors, access.bank_conflicts) == (1, 1, 0)


def test_a_masked_tail_issues_no_load_for_an_idle_warp():
    access = lanes.memory_access(lanes.row_mapping(300), "f32")
    assert (access.loads, access.sectors) == (5, 38)


@pytest.mark.parametrize(("dtype", "size"), [("i8", 1), ("f16", 2), ("f32", 4)])
def test_scattered_scalar_loads_against_sets(dtype, size):
    elements = np.random.default_rng(size).permutation(2 * 32 * 5).reshape(2, 32, 5)
    instructions = [warp[:, slot] * size for warp in elements for slot in range(5)]
    turns = [max(Counter(word % 32 for word in set(at // 4)).values()) for at in instructions]
    access = lanes.memory_access(lanes.Layout(320, elements), dtype)
    assert access.sectors == sum(len(set(at // 32)) for at in instructions)
    assert (access.bank_conflicts, access.conflict_ways) == (sum(turns) - 10, max(turns))


def test_refusals():
    with pytest.raises(ValueError, match=r"one of \[64, 32\]"):
        lanes.memory_access(lanes.mma(), "f32", vector_bits=128)
    with pytest.raises(ValueError, match="row_stride = 4"):
        lanes.memory_access(lanes.mma(), "f32", row_stride=4)
    with pytest.raises(TypeError, match="dtype = 'f4'"):
        lanes.memory_access(lanes.mma(), "f4")
