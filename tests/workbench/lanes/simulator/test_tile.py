import functools

import numpy as np
import pytest
import torch

from workbench import lanes
from workbench.lanes.layouts.rows import row_map
from workbench.lanes.precision import Precision
from workbench.lanes.simulator.kinds import KINDS
from workbench.lanes.simulator.reduction import METHODS, Reducer
from workbench.observation import observe

each_method = pytest.mark.parametrize("method", METHODS)


def steps(tile):
    return [str(step) for step in tile.trace]


@each_method
@pytest.mark.parametrize(
    ("values", "layout", "total"),
    [
        ([1, 2, 3, 4], lanes.distribute(4, 4, lanes=32), 10),
        ([1, 2, 3, 4], lanes.distribute(4, 1, lanes=32), 10),
        (np.arange(64), lanes.distribute(64, 1), 2016),
        (np.ones(512), lanes.blocked(512, [1], [16], [32], [0]), 512),
        (np.arange(12).reshape(2, 6), lanes.distribute((2, 6), (1, 2)), [15, 51]),
    ],
)
def test_sums_that_real_kernels_got_wrong(values, layout, total, method):
    assert lanes.Tile(values, layout, reduction=method).row_sum().tolist() == total


def random_layout(draw):
    """Blocked with odd sizes, linear with xored and zero bases, or with no pattern at all."""
    choice = draw.integers(3)
    if choice == 0:
        sizes = [draw.integers(1, most, 2) for most in (13, 4, 7, 4)]
        return lanes.blocked(*sizes, draw.permutation(2))
    if choice == 1:
        bases = [[0, 1], [0, 2], [0, 4], [1, 0], [2, 0], [0, 0], draw.integers(0, 4, 2)]
        return lanes.linear((4, 8), *np.split(draw.permutation(bases), [draw.integers(3), 6]))
    elements = draw.permutation(np.append(np.arange(15), draw.integers(-1, 15, 21)))
    return lanes.Layout((3, 5), elements.reshape(draw.integers(1, 4), -1, 2))


@each_method
def test_every_holder_of_a_row_ends_with_its_result_in_any_layout(method):
    draw = np.random.default_rng(0)
    for _ in range(300):
        layout = random_layout(draw)
        # Large random integers: a lost or doubled element cannot cancel, and order cannot matter.
        values = draw.integers(-(2**50), 0, layout.shape)
        block, rows = lanes.Block(layout.warps, layout.lanes, batch=[1]), row_map(layout)
        reducer = Reducer(block, rows, Precision.of(values), method, barrier=True)
        holds = rows.rows >= 0
        for operation in (np.maximum, np.add):
            results = reducer.reduce(values.ravel()[layout.elements().T][None], operation)[0]
            expected = operation.reduce(values, axis=-1)[rows.rows]
            np.testing.assert_array_equal(results[holds], expected[holds], repr(layout))
        assert not block.trace.races


@each_method
def test_nothing_crosses_lanes_but_by_the_blocks_exchanges(monkeypatch, method):
    for name in ("shuffle_xor", "shuffle_down"):
        monkeypatch.setattr(lanes.Block, name, lambda self, values, offset: 0 * values)
    assert lanes.Tile(np.ones(128), lanes.distribute(128, 4), reduction=method).row_sum() == 4


@pytest.mark.parametrize(
    ("layout", "method", "expected"),
    [
        (lanes.distribute(8, 1), "xor", ["shuffle_xor 1", "shuffle_xor 2", "shuffle_xor 4"]),
        (lanes.distribute(4, 1), "xor_descending", ["shuffle_xor 2", "shuffle_xor 1"]),
        (lanes.distribute(3, 1), "down", ["shuffle_down 1", "shuffle_down 2", "shuffle_index"]),
        (lanes.distribute(4, 4, lanes=32), "xor", []),
        (lanes.mma(), "xor", ["shuffle_xor 1", "shuffle_xor 2"]),
        (lanes.mfma(transposed=True), "xor", ["shuffle_xor 16", "shuffle_xor 32"]),
        (
            lanes.blocked(4, [1], [2], [2], [0]),
            "xor",
            ["shuffle_xor 1", "shared_store", "barrier", "shared_load"] * 2,
        ),
    ],
)
def test_the_steps_are_the_hardwares(layout, method, expected):
    tile = lanes.Tile(np.ones(layout.shape), layout, reduction=method)
    tile.row_sum()
    assert steps(tile) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_sums_round_in_the_tiles_dtype_and_order(dtype):
    values = torch.randn(50, 32, 4).to(dtype)
    ascending = descending = functools.reduce(torch.add, values.unbind(-1))
    for _ in range(5):
        ascending = ascending[:, ::2] + ascending[:, 1::2]
        descending = torch.add(*descending.chunk(2, dim=1))
    assert not torch.equal(ascending, descending)
    for method, expected in [("xor", ascending), ("xor_descending", descending)]:
        tile = lanes.Tile(values.flatten(1), lanes.distribute(128, 4), reduction=method)
        torch.testing.assert_close(tile.row_sum(), expected[:, 0], rtol=0, atol=0)


def test_bf16_rounds_as_torch_does():
    bits = np.random.default_rng(0).integers(0, 2**32, 20000, dtype=np.uint32)
    edges = np.array([0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 0xFF800000], dtype=np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF8000, edges]).view(np.float32)
    expected = torch.from_numpy(values).bfloat16().float()
    np.testing.assert_array_equal(Precision.of(values, "bf16").round(values), expected)


@pytest.mark.parametrize("barrier", [False, True])
def test_flydsls_race_between_maximum_and_sum(barrier):
    tile = lanes.Tile(np.ones(256), lanes.row_mapping(256), barrier_before_reuse=barrier)
    tile.row_max()
    assert not tile.trace.races
    tile.row_sum()
    assert ("RACE: warp 0 writes shared slot 0" in repr(tile.trace)) != barrier


@pytest.mark.parametrize("kind", KINDS)
def test_row_operations_of_each_kind(kind):
    draw = np.random.default_rng(0)
    values, factor = draw.normal(size=(3, 8, 16)), draw.uniform(1, 2, (3, 8))
    original = values.copy()
    tile = lanes.Tile(values, kind=kind)
    np.testing.assert_array_equal(tile.row_max(1.5), np.maximum(values.max(-1), 1.5))
    tile.exp_diff(factor).rowwise_scale(factor).scale_mul(3).scale_div(2 * factor)
    expected = 1.5 * np.exp(values - factor[..., None])
    np.testing.assert_allclose(tile.values, expected, rtol=1e-14)
    np.testing.assert_allclose(tile.row_sum(), expected.sum(-1), rtol=1e-14)
    np.testing.assert_array_equal(values, original)

    counts = tile.trace.counts
    assert (counts["shuffles"] > 0) == (kind in ("whitebox", "bounce"))
    assert (counts["shared_accesses"] > 0) == (kind == "bounce")


def test_an_accumulator_bounces_there_and_back():
    tile = lanes.Tile(np.ones((8, 8)), kind="bounce").scale_mul(2)
    assert steps(tile) == ["shared_store", "barrier", "shared_load", "barrier"] * 2


def test_masked_and_empty_rows_become_zeros():
    layout = lanes.distribute((2, 2), (1, 1))
    tile = lanes.Tile([[-70000.0, -70001.0], [-70000.0, 0.0]], layout)
    assert tile.exp_diff(tile.row_max()).values.tolist() == [[0, 0], [0, 1]]
    assert lanes.Tile(np.ones((2, 2)), layout).scale_div([5e-5, 2]).row_sum().tolist() == [0, 1]


def test_a_tile_made_beforehand_still_makes_its_caller_untimed():
    tile = lanes.Tile(np.ones((2, 2)), kind="unit")
    with observe() as observation:
        tile.row_sum()
    assert "simulated" in observation.untimed


ONES = np.ones((8, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lanes.Tile(ONES, lanes.fragment((8, 8)), kind="unit"), "private to one lane"),
        (lambda: lanes.Tile(ONES, lanes.mma((8, 8)), kind="bounce"), "one warp exactly once"),
        (lambda: lanes.Tile(ONES, kind="cmma"), "kind = 'cmma'"),
        (lambda: lanes.Tile(ONES, "unit"), "not a Layout"),
        (lambda: lanes.Tile(ONES, lanes.mma()), r"must be \(16, 8\)"),
        (lambda: lanes.Tile(ONES, reduction="up"), "reduction = 'up'"),
        (lambda: lanes.Tile(ONES.astype(complex)), "complex128"),
        (lambda: lanes.Tile(ONES.astype(int)).exp_diff(0), "needs floats"),
        (lambda: lanes.Tile(ONES).row_max(np.ones(3)), "base has shape"),
        (lambda: lanes.Tile(ONES).exp_diff(None), "row_values = None"),
        (lambda: lanes.Tile(ONES * 1j, dtype="f32"), "real numbers"),
        (lambda: lanes.Tile(ONES / 2, dtype="i32"), "values holds 0.5"),
        (lambda: lanes.Tile(ONES * 300, dtype="i8"), "values holds 300"),
        (lambda: lanes.Tile(ONES.astype(int)).row_max(7.5), "base holds 7.5"),
        (lambda: lanes.Tile(torch.ones(8, 8, device="meta")), "no values"),
        (lambda: lanes.Tile(np.ones(64)), "Pass a layout"),
        (lambda: lanes.Tile(ONES).add_product(ONES, ONES[:3]), r"a has shape \(8, 8\) and b"),
        (lambda: lanes.Tile(ONES).mask(ONES), "pass booleans"),
        (lambda: lanes.Tile(np.broadcast_to(1.0, (2**30, 8, 8))), "limit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
