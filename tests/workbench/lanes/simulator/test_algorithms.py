import numpy as np
import pytest
import torch

from workbench import lanes
from workbench.lanes.simulator.kinds import KINDS

TILES = {
    **{kind: {"kind": kind} for kind in KINDS},
    "split rows": {"layout": lanes.fragment((8, 16), split_rows=True), "kind": "bounce"},
    "mma": {"layout": lanes.mma((32, 16), (2, 2))},
    "mfma": {"layout": lanes.mfma()},
    "one row": {"layout": lanes.distribute(16, 2, lanes=32)},
    "rank 3": {"layout": lanes.distribute((2, 3, 16), (1, 1, 4))},
}
each_tile = pytest.mark.parametrize("tile", TILES.values(), ids=TILES)


@pytest.mark.parametrize(
    "layout", [None, lanes.distribute(128, 2), lanes.distribute((16, 128, 128), (16, 128, 4))]
)
def test_irees_case(layout):
    run = lanes.softmax(np.full((16, 128, 128), 5, np.float32), layout)
    assert run.values.dtype == np.float32
    assert (run.values == 0.0078125).all()
    assert {step.op for step in run.trace} == {"load", "shuffle_xor"}


def test_counts_add_up_over_blocks():
    counts = lanes.softmax(torch.zeros(3, 1024), lanes.row_mapping(1024, 4)).trace.counts
    assert (counts["loads"], counts["sectors"]) == (3 * 4, 3 * 128)
    assert counts["shuffles"] == 3 * 2 * (4 * 6 + 2)  # Four waves of 64, then four slots.
    assert counts["barriers"] == 3 * 5


@each_tile
def test_three_stages_give_torchs_answer_for_special_rows_too(tile):
    x = torch.randn(2, 19, 16, dtype=torch.float64)
    x[0, 0], x[0, 1, 3], x[0, 2, 3], x[0, 3, :9] = -np.inf, np.nan, np.inf, -np.inf
    x[0, 4] -= 1e5
    actual = lanes.softmax(x, **tile).values
    torch.testing.assert_close(actual, x.softmax(-1), rtol=1e-13, atol=0, equal_nan=True)


@each_tile
def test_online_softmax_over_ragged_rows(tile):
    x = 10 * torch.randn(21, 53, dtype=torch.float64)
    x[0], x[1, :40] = -np.inf, -np.inf
    x[2] -= 1e5
    expected = x.softmax(-1)
    expected[[0, 2]] = 0
    torch.testing.assert_close(lanes.online_softmax(x, **tile).values, expected, rtol=1e-13, atol=0)


def reference_attention(q, k, v, mask):
    scores = (q.double() @ k.double().mT / q.shape[-1] ** 0.5).masked_fill(~mask, -np.inf)
    return scores.softmax(-1).nan_to_num(0) @ v.double()


@each_tile
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_masked_attention_equals_float64(tile, dtype):
    q, k, v = (torch.randn(2, *shape).to(dtype) for shape in [(19, 12), (37, 12), (37, 21)])
    mask = torch.rand(19, 37) < 0.6
    mask[3], mask[4, :32] = False, False
    run = lanes.attention(q, k, v, mask=mask, **tile)
    assert run.values.dtype == dtype
    assert not run.values[:, 3].any()
    assert not run.trace.races
    # Outputs are averages of values of size one, so their errors are a few eps.
    tolerance = 8 * torch.finfo(dtype).eps
    expected = reference_attention(q, k, v, mask)
    torch.testing.assert_close(run.values.double(), expected, rtol=0, atol=tolerance)


def test_attention_without_a_mask_at_a_given_scale():
    q, k, v = torch.randn(3, 5, 4, dtype=torch.float64)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=2)
    actual = lanes.attention(q.numpy(), k.numpy(), v.numpy(), scale=2).values
    np.testing.assert_allclose(actual, expected, atol=1e-14)


ONES = np.ones((4, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lanes.softmax(ONES, lanes.distribute(4, 1)), "online_softmax"),
        (lambda: lanes.softmax([1, 2]), "dtype='f32'"),
        (lambda: lanes.online_softmax(np.ones((0, 4))), "at least one row"),
        (lambda: lanes.attention(ONES, ONES.T, ONES), "same leading axes"),
        (lambda: lanes.attention(ONES, ONES, ONES, mask=ONES), "pass booleans"),
        (lambda: lanes.attention(ONES, ONES, ONES, mask=ONES > 0), "mask has shape"),
        (lambda: lanes.online_softmax(np.broadcast_to(1.0, (2**20, 2**20))), "limit"),
        (lambda: lanes.attention(ONES, ONES, ONES, scale=np.ones(16)), "scale has shape"),
        (lambda: lanes.online_softmax(np.ones(10**5)), "a wider layout"),
        (lambda: lanes.attention(*[np.ones((2**16, 1))] * 3), "limit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
