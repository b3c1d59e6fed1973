import matplotlib.pyplot as plt
import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import line_of
from tests.traced_attention import (
    attention,
    attention_kernel,
    masked_scores,
    operands,
    reference,
    unguarded,
)


@pytest.fixture(scope="module")
def traced():
    return wb.trace(attention, *operands(), program=1)


def test_tiles_are_those_of_the_chosen_program(traced):
    q, k, v = operands()
    scores = masked_scores(q, k)[16:32]
    products, masked = traced["scores"][::2], traced["scores"][1::2]
    torch.testing.assert_close(torch.hstack(products), q[16:32] @ k[:32].T)
    torch.testing.assert_close(torch.hstack(masked), scores[:, :32])
    torch.testing.assert_close(traced["acc"][-1], reference(q, k, v)[16:32])
    torch.testing.assert_close(traced.output, reference(q, k, v))
    # It starts as a constant, and then only takes what a helper returns.
    highs = [torch.full((16,), -torch.inf), scores[:, :16].amax(1), scores.amax(1)]
    torch.testing.assert_close(traced["high"], highs)
    assert [int(x) for x in traced["start"]] == [0, 16]


def test_frame_has_a_row_for_each_value(traced):
    line = line_of(attention_kernel, "tl.where(seen")
    rows = traced.frame.query("name == 'scores' and line == @line")
    tiles = traced["scores", line]
    assert list(rows.iteration) == [0, 1]
    assert list(rows.nonfinite) == [int(x.isinf().sum()) for x in tiles]
    assert list(rows["min"]) == [float(x[x.isfinite()].min()) for x in tiles]
    assert list(rows["max"]) == [float(x.max()) for x in tiles]
    first = rows.iloc[0]
    assert (first.kernel, first["shape"], first["dtype"]) == (
        "attention_kernel",
        (16, 16),
        "float32",
    )
    assert set(traced.frame.query("name == 'decay'").function) == {"absorb"}
    assert list(traced)[:4] == ["rows", "dims", "q", "high"]


def test_text_and_html(traced):
    for text in (repr(traced), traced._repr_html_()):
        assert "program (1, 0, 0) of attention_kernel" in text
        assert "No inf or NaN reaches an output" in text
        assert "new_high" in text


@triton.jit
def larger(a, b):
    best = tl.maximum(a, b)
    return best


@triton.jit
def assorted(x_ptr, out_ptr, n):
    index = tl.arange(0, 8)
    mask = index < n
    pointers = x_ptr + 2 * index
    x = tl.load(pointers, mask, other=0.0)
    copy = x
    square = x * x
    again = x * x
    unused = x + 1  # noqa: F841
    brain, eight = x.to(tl.bfloat16), x.to(tl.float8e4nv)  # noqa: F841
    unsigned = (index - 1).to(tl.uint32)  # noqa: F841
    pair = (x, -x)  # noqa: F841
    for step in tl.static_range(2):
        copy += step + 1
    if n > 100:
        never = x * 2
        tl.store(out_ptr + index, never)
    top = tl.reduce(x, 0, larger)
    tl.store(out_ptr + index, copy + square + again + top)


def test_what_the_compiler_folds_and_every_type():
    x = torch.arange(16.0) / 3
    found = wb.trace(lambda x, out: assorted[(1,)](x, out, 6), x, torch.zeros(8))
    loaded = x[::2] * (torch.arange(8) < 6)
    expected = {
        "index": [torch.arange(8, dtype=torch.int32)],
        "mask": [torch.arange(8) < 6],
        "pointers": [2 * torch.arange(8)],
        "x": [loaded],
        "copy": [loaded, loaded + 1, loaded + 1 + 2],
        "square": [loaded * loaded],
        "again": [loaded * loaded],
        "unused": [loaded + 1],
        "brain": [loaded.bfloat16()],
        "eight": [loaded.to(torch.float8_e4m3fn)],
        "unsigned": [torch.arange(-1, 7).to(torch.uint32)],
        "pair[0]": [loaded],
        "pair[1]": [-loaded],
        "step": list(torch.arange(2, dtype=torch.int32)),
        "top": [loaded.max()],
    }
    assert list(found) == list(expected)
    for name, tiles in expected.items():
        assert [(x.dtype, x.tolist()) for x in found[name]] == [
            (x.dtype, x.tolist()) for x in tiles
        ]
    assert found.frame.set_index("name").dtype["pointers"] == "x_ptr + int64"


@triton.autotune([triton.Config({"B": 8}), triton.Config({"B": 4})], [], restore_value=["x_ptr"])
@triton.jit
def grow(x_ptr, B: tl.constexpr):
    index = tl.program_id(0) * B + tl.arange(0, B)
    x = tl.load(x_ptr + index) * 2
    tl.store(x_ptr + index, x)


@triton.jit
def take_tickets(counter_ptr, out_ptr):
    ticket = tl.atomic_add(counter_ptr, 1)
    tl.store(out_ptr + ticket, tl.program_id(0))


def several(x):
    counter, order = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (1, 4))
    for _ in range(2):
        grow[lambda meta: (len(x) // meta["B"],)](x)
    take_tickets[(4,)](counter, order)
    return x, counter, order


def test_launches_run_once_on_copies():
    x = torch.arange(16.0)
    found = wb.trace(several, x, program=1)
    assert x.equal(torch.arange(16.0))
    assert found.output[0].equal(4 * x)
    assert found.output[1].item() == 4
    torch.testing.assert_close(found["x"], [2 * x[8:], 4 * x[8:]])
    assert list(found.frame.query("name == 'x'").launch) == [0, 1]
    assert found.output[2][found["ticket"][0]] == 1
    assert "B: 8" in repr(found)
    assert not found.findings


@pytest.mark.parametrize("kernel", [grow, "grow"])
def test_one_kernel(kernel):
    assert set(wb.trace(several, torch.ones(16), kernel=kernel).frame.kernel) == {"grow"}


def test_a_program_that_only_some_grids_have():
    assert list(wb.trace(several, torch.ones(16), program=(3, 0))) == ["ticket"]


def test_target_is_the_enclosing_blocks():
    with wb.emulate("gfx942"):
        assert wb.trace(several, torch.ones(16, device="cuda")).target == "gfx942"


def test_findings_are_kept():
    found = wb.trace(lambda x: grow.fn[(1,)](x, 8), torch.ones(7))
    assert {x.kind for x in found.findings} == {"out_of_bounds"}
    assert "out_of_bounds" in repr(found)


@triton.jit
def count_up(out_ptr, n, at):
    total = tl.zeros([256], tl.float32)
    for i in range(n):
        total += 1
        spike = 1 / (total - at)
        tl.store(out_ptr + tl.arange(0, 256), spike, i == n - 1)


def test_a_long_loop_keeps_its_ends_and_its_first_inf():
    found = wb.trace(lambda x: count_up[(1,)](x, 1000, 500), torch.ones(256), max_bytes=100_000)
    rows = found.frame.query("name == 'spike'")
    kept = list(rows.iteration)
    assert kept[:5] == [0, 1, 2, 3, 4]
    assert kept[-2:] == [998, 999]
    assert len(found.frame) < 200
    assert list(rows.query("nonfinite > 0").iteration) == [499]
    assert [float(x[0]) for x in found["spike"]] == [
        float(1 / torch.tensor(i - 499.0)) for i in kept
    ]
    assert found.dropped["spike"] == 1000 - len(kept)
    assert f"{1000 - len(kept)} of spike" in repr(found)


def test_diff(traced):
    assert traced.diff(wb.trace(attention, *operands(), program=1)) is None
    difference = traced.diff(wb.trace(unguarded, *operands(), program=1))
    assert (difference, difference.iteration) == ("shift", 0)
    assert "in 9 of 16 elements, and at [7] it is 0.0, against -inf" in repr(difference)

    q, k, v = operands()
    v[20, 3] += 1e-3
    moved = wb.trace(attention, q, k, v, program=1)
    assert (traced.diff(moved), traced.diff(moved).iteration) == ("v", 1)
    assert traced.diff(moved, atol=1e-2) is None
    other = wb.trace(attention, *operands(), program=0)
    assert "(program (1, 0, 0), against (0, 0, 0))" in repr(traced.diff(other))


def test_diff_of_loops_that_end_apart():
    short, long = (
        wb.trace(lambda x, n=n: count_up[(1,)](x, n, -1), torch.ones(256)) for n in (3, 5)
    )
    assert "runs 3 times, against 5" in repr(short.diff(long))
    assert (long.diff(short), long.diff(short).iteration) == ("i", 3)


def test_plot():
    found = wb.trace(unguarded, *operands())
    tile, ranges = found.plot("weights").axes[:2]
    assert tile.get_title("left").endswith("iteration 0")
    assert [x.get_text() for x in tile.get_legend().get_texts()] == [f"NaN ({9 * 16})"]
    assert list(ranges.lines[1].get_ydata()) == list(found.frame.query("name == 'weights'")["max"])
    assert list(found.plot("start").lines[0].get_ydata()) == [0, 16]
    assert (found.plot("q").images[0].get_array() == operands()[0][16:32].numpy()).all()
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"kernel": "shrink"}, ValueError, "'shrink' was not launched; choose from grow, take_"),
        ({"kernel": several}, TypeError, "is no Triton kernel"),
        ({"program": 4}, ValueError, r"\(4, 0, 0\) is outside the grid.* \(2, 1, 1\) of grow"),
        ({"program": -1}, ValueError, "program = -1"),
        ({"program": (0, 0, 0, 0)}, ValueError, "one to three"),
        ({"program": "0"}, TypeError, "program = '0'"),
        ({"max_bytes": 0}, ValueError, "max_bytes = 0"),
        ({"target": "sm_1"}, ValueError, "sm_1"),
    ],
)
def test_wrong_keywords(options, error, text):
    with pytest.raises(error, match=text):
        wb.trace(several, torch.ones(16), **options)


def test_other_mistakes(traced):
    with pytest.raises(TypeError, match="pass the Python function that launches it"):
        wb.trace(grow, torch.ones(16))
    with pytest.raises(ValueError, match="launched no Triton kernel"):
        wb.trace(torch.exp, torch.ones(16))
    with pytest.raises(KeyError, match="Did you mean 'scores'"):
        traced["score"]
    with pytest.raises(ValueError, match="not assigned at line 1, but at"):
        traced.plot(("scores", 1))
    with pytest.raises(ValueError, match="index = 4 is out of range"):
        traced.plot("scores", 4)
    with pytest.raises(ValueError, match="no variable with a name"):
        traced.diff(wb.trace(several, torch.ones(16)))
