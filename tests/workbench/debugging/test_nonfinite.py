import math
import sys

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import line_of
from tests.traced_attention import absorb, attention, operands, reference, unguarded
from workbench.emulator.debugging import Tracer, ledger

INF = math.inf


def test_masks_and_discarded_nans_are_no_fault():
    found = wb.trace(attention, *operands(), program=2)
    assert found["acc"][-1].isnan().any()
    assert found["scores"][-1].isinf().any()
    assert found.first_nonfinite is None


def test_the_line_that_subtracts_two_masks_is_blamed():
    found = wb.trace(unguarded, *operands())
    origin = found.first_nonfinite
    assert (origin.kernel, origin.line) == ("attention_kernel", line_of(absorb, "weights ="))
    assert (origin.program, origin.element, origin.operands) == ((1, 0, 0), (7, 0), (-INF, -INF))
    assert origin.meant.kind == "constant"
    assert origin.output == "output[23, 0]"
    assert set(found.frame.program) == {(1, 0, 0)}
    assert "computes -inf - -inf = nan" in repr(found)
    assert origin.source in origin._repr_html_()


@triton.jit
def narrow_sums(x_ptr, sums_ptr):
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    total = tl.sum(tl.load(x_ptr + row * 4 + tl.arange(0, 4)))
    tl.store(sums_ptr + row, total.to(tl.float16))


@triton.jit
def scale(x_ptr, factor_ptr, out_ptr, n):
    index = tl.arange(0, 8)
    x = tl.load(x_ptr + index)
    y = x * tl.load(factor_ptr + index)
    tl.store(out_ptr + index, y, index < n)


def sums_of(x):
    sums = torch.empty(8, dtype=torch.float16, device="cuda")
    narrow_sums[(4, 2)](x, sums)
    return sums


def scaled(x, factor, n=8):
    out = torch.zeros(8, device="cuda")
    scale[(1,)](x, factor, out, n)
    return out


def large_rows(*rows):
    x = torch.ones(8, 4)
    for row in rows:
        x[row] = 20_000 + row
    return x


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x,
        lambda x: x.float().clone(),
        lambda x: -2 * x,
        lambda x: torch.zeros_like(x).copy_(x).add_(1),
        lambda x: x.repeat(2, 1).sum(0),
    ],
)
def test_an_overflow_is_followed_through_memory(between):
    found = wb.trace(lambda x, f: scaled(between(sums_of(x)), f), large_rows(5), torch.zeros(8))
    origin = found.first_nonfinite
    assert (origin.kernel, origin.line) == ("narrow_sums", line_of(narrow_sums, "tl.float16"))
    assert (origin.program, origin.operands, origin.value) == ((2, 1, 0), (80_020,), INF)
    assert (origin.then.kernel, origin.then.line) == ("scale", line_of(scale, "y ="))
    assert found["total"] == [80_020]


def test_of_an_inf_and_the_nan_that_it_makes_the_nan_is_told():
    found = wb.trace(
        lambda x, f: scaled(sums_of(x)[5].repeat(8), f), large_rows(5), torch.eye(8)[0]
    )
    assert found.output[0] == INF
    assert (found.first_nonfinite.output, found.first_nonfinite.then.operands) == (
        "output[1]",
        (INF, 0),
    )


@pytest.mark.parametrize(
    "rest",
    [
        lambda sums: sums[2:].float(),
        lambda sums: sums[2:].sum().item(),
        lambda sums: sums.masked_fill(torch.arange(8, device="cuda") < 2, 0),
        lambda sums: scaled(sums[5:6].repeat(8), torch.ones_like(sums)),
    ],
)
def test_an_overflow_that_is_left_behind_is_not_blamed(rest):
    origin = wb.trace(lambda x: rest(sums_of(x)), large_rows(1, 5)).first_nonfinite
    assert origin.operands == (80_020,)


@pytest.mark.parametrize("taken", [torch.Tensor.tolist, lambda sums: sums.cpu().numpy()])
def test_an_output_that_is_no_tensor_counts(taken):
    assert wb.trace(lambda x: (x, taken(sums_of(x))), large_rows(5)).first_nonfinite.value == INF
    assert wb.trace(lambda x: (x, taken(sums_of(x)[:5])), large_rows(5)).first_nonfinite is None


def test_one_that_no_store_keeps_is_not_blamed():
    x, factor = torch.ones(8), torch.ones(8)
    x[6:] = factor[6:] = 1e30
    assert wb.trace(scaled, x, factor, 6).first_nonfinite is None
    assert wb.trace(scaled, x, factor, 7).first_nonfinite.element == (6,)


@pytest.mark.parametrize("value", [math.nan, INF])
def test_an_input_is_named(value):
    x = torch.ones(8)
    x[3] = value
    origin = wb.trace(scaled, x, torch.zeros(8)).first_nonfinite
    assert (origin.kind, origin.line) == ("input", line_of(scale, "x = tl.load"))
    assert f"loads {value} from x_ptr[3], which came in with the input x" in repr(origin)
    assert wb.trace(scaled, x, torch.zeros(8), 3).first_nonfinite is None


def test_a_mask_that_is_passed_in_is_meant():
    origin = wb.trace(scaled, torch.full((8,), -INF), torch.zeros(8)).first_nonfinite
    assert (origin.line, origin.operands) == (line_of(scale, "y ="), (-INF, 0))
    assert origin.meant.kind == "input"


def test_unwritten_memory_is_named():
    origin = wb.trace(lambda x: scaled(torch.empty_like(x), x), torch.ones(8)).first_nonfinite
    assert (origin.kind, origin.line) == ("unwritten", line_of(scale, "x = tl.load"))
    found = wb.trace(lambda x: scaled(x, x) + torch.empty_like(x), torch.ones(8))
    assert (found.first_nonfinite.kind, found.first_nonfinite.kernel) == ("unwritten", None)


def test_torchs_code_is_named():
    def function(x):
        return scaled((x - 2).sqrt(), x), sys._getframe().f_lineno

    found = wb.trace(function, torch.ones(8))
    origin = found.first_nonfinite
    assert (origin.kind, origin.file, origin.line) == ("torch", __file__, found.output[1])
    assert "torch's sqrt makes nan" in repr(origin)


def test_outputs_that_are_not_returned():
    x = large_rows(2)
    found = wb.trace(lambda x, sums: narrow_sums[(8,)](x, sums), x, torch.zeros(8).half())
    assert found.first_nonfinite.output == "sums[2]"
    with wb.emulate():
        x, sums = x.cuda(), torch.zeros(8, device="cuda").half()
        assert wb.trace(lambda: narrow_sums[(8,)](x, sums)).first_nonfinite.program == (2, 0, 0)


@triton.jit
def one_fault(x_ptr, out_ptr, WHICH: tl.constexpr):
    index = tl.arange(0, 16)
    x = tl.load(x_ptr + index[:, None] * 16 + index)
    if WHICH == "dot":
        y = tl.sum(tl.dot(x, x, input_precision="ieee"), 1)
    elif WHICH == "sum":
        y = tl.sum(x * 1e19, 0)
    elif WHICH == "exp":
        e = tl.exp(x)
        y = tl.max(e / tl.sum(e, 1)[:, None], 1, return_indices=True)[0] + tl.sum(e * 0, 1)
    elif WHICH == "mask":
        high = tl.max(tl.where(x < 0, x, -float("inf")), 1)
        log_sum = high + tl.log(tl.sum(x * 0, 1))
        y = high - log_sum
    elif WHICH == "atomic":
        tl.atomic_add(out_ptr + index[:, None] * 0 + index, x * 1e19)
    if WHICH != "atomic":
        tl.store(out_ptr + index, y)


@pytest.mark.parametrize(
    ("which", "text", "terms"),
    [
        ("dot", "tl.dot", (2e19, 2e19, 0)),
        ("sum", "y = tl.sum(x *", (1e19, 2e38)),
        ("exp", "e = ", (2e19,)),
        ("mask", "y = high", (-INF, -INF)),
        ("atomic", "atomic_add", (2e38, 2e38)),
    ],
)
def test_operands_of_each_kind_of_operation(which, text, terms):
    x = torch.ones(16, 16)
    x[3, 3] = x[4, 3] = 2e19
    found = wb.trace(lambda x, out: one_fault[(1,)](x, out, which), x, torch.zeros(16))
    assert found.first_nonfinite.line == line_of(one_fault, text)
    assert found.first_nonfinite.operands == pytest.approx(terms)


@triton.jit
def through_bits(x_ptr, out_ptr, WHICH: tl.constexpr):
    index = tl.arange(0, 8)
    x = tl.load(x_ptr + index)
    if WHICH == "sort":
        ordered = tl.sort(tl.where(index < 6, x, -float("inf")))
        tl.store(out_ptr + index, ordered * 0)
    elif WHICH == "assembly":
        twice = tl.inline_asm_elementwise("add.f32 $0, $1, $1;", "=f,f", [x * x], x.dtype, True, 1)
        tl.store(out_ptr + index, twice)
    elif WHICH == "atomic":
        tl.atomic_max(out_ptr + index, x * x)
    else:
        tl.store(
            out_ptr + index, (x.to(tl.int32, bitcast=True) | 0x7F << 24).to(x.dtype, bitcast=True)
        )


@pytest.mark.parametrize(
    ("which", "text", "deed"),
    [
        ("sort", "ordered * 0", "computes -inf * 0"),
        ("atomic", "atomic_max", "computes 1e+30 * 1e+30"),
        ("assembly", "twice =", "computes 1e+30 * 1e+30"),
        ("made", "0x7F", "takes the bits"),
    ],
)
def test_a_float_is_followed_through_its_bits(which, text, deed):
    x = torch.tensor([1e30, 1.0] * 4)
    found = wb.trace(lambda x, out: through_bits[(1,)](x, out, which), x, torch.zeros(8))
    assert found.first_nonfinite.line == line_of(through_bits, text)
    assert found.first_nonfinite.deed.startswith(deed)


@triton.jit
def diverge(x_ptr, out_ptr):
    program = tl.program_id(0)
    x = tl.load(x_ptr + program)
    for _ in range(program):
        wasted = x * 0 / 0
        x = tl.where(x > 0, x, wasted)
        if program % 2:
            x = x * x
    tl.store(out_ptr + program, x)


def test_programs_that_part_and_meet(monkeypatch):
    def traced():
        x = torch.tensor([1e30, 2, 1e30, 2, 1e30, 1e3, 1e30, 1])
        return wb.trace(lambda x, out: diverge[(8,)](x, out), x, x.clone())

    found = traced()
    origin, line = found.first_nonfinite, line_of(diverge, "x * x")
    assert (origin.line, origin.program) == (line, (5, 0, 0))
    assert origin.operands == pytest.approx((1e24, 1e24))
    assert list(found.frame.query("line == @line").nonfinite) == [0, 0, 0, 1, 1]

    monkeypatch.setattr(ledger, "_LINE_BYTES", 0)
    origin = traced().first_nonfinite
    assert (origin.line, origin.program, origin.operands) == (line, (5, 0, 0), ())
    assert "operands were not kept" in repr(origin)


class Doubling(torch.autograd.Function):
    """Its backward pass goes through a sum that overflows."""

    @staticmethod
    def forward(_context, x):
        return scaled(x, torch.full_like(x, 2))

    @staticmethod
    def backward(_context, gradient):
        sums = sums_of(torch.full((8, 4), 2e4, device="cuda"))
        return 2 * gradient + scaled(sums, torch.zeros_like(gradient))


def test_a_backward_pass_inside_the_function():
    found = wb.trace(lambda x: Doubling.apply(x).sum().backward(), torch.ones(8).requires_grad_())
    origin = found.first_nonfinite
    assert (origin.kernel, origin.launch, origin.output) == ("narrow_sums", 1, "x.grad[0]")


def test_the_gate_names_the_line():
    with pytest.raises(AssertionError, match="values of output are off") as failure:
        wb.assert_matches(unguarded, reference, *operands(), target="sm_90")
    assert f"traced_attention.py:{line_of(absorb, 'weights =')}: " in str(failure.value)


def test_so_does_an_experiment_in_a_backward_pass():
    results = wb.Experiment(
        "doubling",
        cases=[{}],
        inputs=lambda: torch.randn(8),
        variants={"ours": Doubling.apply},
        reference=lambda x: 2 * x,
        backward=True,
        target="sm_90",
    ).run(progress=False)
    message = results.frame.message.item()
    assert f":{line_of(narrow_sums, 'tl.float16')}: in narrow_sums" in message
    assert "It reaches dx[0]" in message


def test_the_gate_passes_over_what_the_reference_has_too():
    def function(x):  # It is launched on CPU tensors.
        narrow_sums[(8,)](x, sums := torch.empty(8, dtype=torch.float16))
        return sums

    x = large_rows(5)
    x[1, 0] = math.nan
    with pytest.raises(AssertionError, match="casts 80020 to float16") as failure:
        wb.assert_matches(function, lambda x: x.sum(1).clamp(max=6e4).half(), x)
    assert "input" not in str(failure.value)


@triton.autotune([triton.Config({"WIDTH": 8}), triton.Config({"WIDTH": 16})], [])
@triton.jit
def normalize(x_ptr, out_ptr, WIDTH: tl.constexpr):
    index = tl.arange(0, WIDTH)
    x = tl.load(x_ptr + index, index < 8, other=0.0)
    tl.store(out_ptr + index, x / tl.sum(x / x), index < 8)


def test_the_gate_follows_the_configuration_that_fails():
    def function(x):
        normalize[(1,)](x, out := torch.empty_like(x))
        return out

    with pytest.raises(AssertionError, match=r"(?s)WIDTH: 16.*computes 0 / 0 = nan"):
        wb.assert_matches(function, lambda x: x / 8, torch.randn(8), target="sm_90")


def test_the_gate_traces_nothing_else(monkeypatch):
    started = []
    monkeypatch.setattr(Tracer, "watching", lambda self: started.append(self))
    wb.assert_matches(attention, reference, *operands(), target="sm_90")
    with pytest.raises(AssertionError):
        wb.assert_matches(attention, lambda *x: 2 * reference(*x), *operands(), target="sm_90")
    assert not started
