import itertools
import subprocess
import sys

import numpy as np
import pytest

from workbench import lanes


def test_mlir_numbers_its_blocks_with_the_last_axis_fastest():
    shape, per_lane = (4, 6, 4), (2, 2, 1)
    whole = np.arange(96).reshape(shape)
    corners = itertools.product(range(0, 4, 2), range(0, 6, 2), range(4))
    blocks = [whole[i : i + 2, j : j + 2, k].ravel() for i, j, k in corners]
    np.testing.assert_array_equal(lanes.distribute(shape, per_lane).elements(), blocks)


def test_more_lanes_than_blocks_replicate():
    layout = lanes.distribute("vector<4xf32>", "vector<2xf32>", lanes=64)
    assert layout.replication == 32
    assert [holder.lane for holder in layout.holders(3)] == list(range(1, 64, 2))


@pytest.mark.parametrize("split_rows", [False, True])
@pytest.mark.parametrize(("shape", "count"), [((8, 8), 32), ((16, 32), 64), ((4, 12), 12)])
def test_fragments_follow_cubeks_formula(shape, count, split_rows):
    local_rows = 2 if split_rows else 1
    c = shape[0] * shape[1] // count // local_rows
    a_row = shape[1] // c
    layout = lanes.fragment(shape, lanes=count, split_rows=split_rows)
    for u in range(count):
        assert layout.held_by(u) == [
            (r * (count // a_row) + u // a_row, c * (u % a_row) + k)
            for r in range(local_rows)
            for k in range(c)
        ]


def test_flydsl_rows():
    scalar, vector = lanes.row_mapping(2000), lanes.row_mapping(4096, 8)
    assert (scalar.warps, scalar.lanes, scalar.padding) == (4, 64, 48)
    assert scalar.elements()[255].tolist() == [*range(255, 2000, 256), -1]
    assert scalar.held_by(63, warp=3)[-1] is None
    assert vector.elements()[1].tolist() == [*range(8, 16), *range(2056, 2064)]
    assert lanes.row_mapping(64).replication == 1  # Masked, where Triton would wrap around.


def test_accumulators_as_the_vendors_document_them():
    assert lanes.mma().held_by(5) == [(1, 2), (1, 3), (9, 2), (9, 3)]
    assert lanes.mfma().held_by(17) == [(4, 1), (5, 1), (6, 1), (7, 1)]
    assert lanes.mfma((32, 32)).holders(12, 3) == [(0, 35, 4)]


def test_blocked_pads_a_shape_that_its_pattern_does_not_divide():
    layout = lanes.blocked((1000,), [4], [32], [4], [0])
    assert (layout.slots, layout.padding, layout.replication) == (8, 24, 1)


def test_reshape_and_transpose_move_nothing():
    layout = lanes.blocked((2, 3, 8), [1, 1, 2], [1, 4, 4], [2, 1, 1], [2, 1, 0])
    turned = layout.transpose((2, 0, 1))
    assert turned.shape == (8, 2, 3)
    for i, j, k in np.ndindex(layout.shape):
        assert turned.holders(k, i, j) == layout.holders(i, j, k)
        assert layout.reshape((6, 8)).holders((3 * i + j, k)) == layout.holders(i, j, k)
    assert turned.transpose((1, 2, 0)) == layout != turned
    assert len({layout, layout.transpose().transpose()}) == 1


def test_a_layout_does_not_change_under_its_user():
    elements = np.array([[0, 1]])
    layout = lanes.Layout(2, elements)
    elements[0, 0] = 1
    assert layout.elements().tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="read-only"):
        layout.elements()[0, 0] = 1


def test_conversions_against_sets():
    draw = np.random.default_rng(0)
    found = set()
    for trial in range(200):
        old = draw.permuted(np.append(np.arange(8), draw.integers(-1, 8, 4))).reshape(2, 2, 3)
        new = draw.permuted(old.reshape([(12, 1), (4, 3), (2, 6), (1, 12)][trial % 4]), axis=1)

        def reachable(groups, old=old, new=new):
            pairs = zip(old.reshape(groups, -1), new.reshape(groups, -1), strict=True)
            return all(set(wanted) - {-1} <= set(held) for held, wanted in pairs)

        means = {"nothing": 12, "register moves": 4, "shuffles": 2, "shared memory": 1}
        cheapest = next(name for name, groups in means.items() if reachable(groups))
        conversion = lanes.Layout(8, old).conversion_to(lanes.Layout(8, new.reshape(old.shape)))
        assert conversion.needs == cheapest
        found.add(cheapest)
    assert len(found) == 4


def test_replication_makes_a_conversion_cheap_one_way_only():
    everywhere, spread = lanes.distribute(32, 32, lanes=32), lanes.distribute(32, 1)
    assert everywhere.conversion_to(spread).needs == "register moves"
    assert "shuffles: lane 0 of warp 0 wants (1,)" in repr(spread.conversion_to(everywhere))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lanes.distribute((10,), (4,)), "does not divide"),
        (lambda: lanes.distribute((4, 4), (4,)), "one size an axis"),
        (lambda: lanes.distribute((8,), (1,), lanes=12), "multiple of 8"),
        (lambda: lanes.distribute((0,), (1,)), r"shape\[0\] = 0"),
        (lambda: lanes.distribute((4.0,), (1,)), "not an integer"),
        (lambda: lanes.distribute("vector<[4]xf32>", (1,)), "fixed size"),
        (lambda: lanes.distribute((2**40, 2**40), (1, 1)), "past the limit"),
        (lambda: lanes.distribute((4,), (4,), lanes=2**40), "past the limit"),
        (lambda: lanes.blocked((2**40,), [1], [32], [4], [0]), "past the limit"),
        (lambda: lanes.blocked((8, 8), [1, 1], [4, 8], [1, 1], [0, 0]), "order"),
        (lambda: lanes.blocked((8, 8), [1], [4, 8], [1, 1], [1, 0]), "size_per_thread"),
        (lambda: lanes.linear((6,), [[1]]), "powers of two"),
        (lambda: lanes.linear((4,), [[4]]), r"register\[0\]"),
        (lambda: lanes.linear((4,), [[0]] * 60), "past the limit"),
        (lambda: lanes.linear((4,), [[1]]), r"No lane holds element \(2,\)"),
        (lambda: lanes.fragment((3, 32)), "no fragment"),
        (lambda: lanes.fragment((1, 32), split_rows=True), "no fragment"),
        (lambda: lanes.row_mapping(2000, 8), "width = 1"),
        (lambda: lanes.mfma(size=8), "16 or 32"),
        (lambda: lanes.mma((16,)), "not a matrix"),
        (lambda: lanes.Layout(2, [[0, 2]]), "outside"),
        (lambda: lanes.mma().holders(16, 0), "not in a 16×8"),
        (lambda: lanes.mma().held_by(32), "0 to 31"),
        (lambda: lanes.mma().reshape((5, 5)), "keep their number"),
        (lambda: lanes.mma().sliced(2), "out of range"),
        (lambda: lanes.mma((16, 16)).conversion_to(lanes.mfma()), "does not match"),
    ],
)
def test_refusals_give_the_reason(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_importing_needs_only_numpy():
    heavy = "{'torch', 'triton', 'ipywidgets', 'IPython', 'matplotlib'}"
    script = f"import sys, workbench.lanes; sys.exit(len({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
