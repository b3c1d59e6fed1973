"""Operations on whole tiles, against torch. Each runs three programs."""

import pytest
import torch
import triton
from packaging.version import Version

import workbench as wb
from tests.tiles import apply, assert_gives

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    ("expression", "function"),
    [
        ("tl.permute(x, 2, 0, 1)", lambda x: x.permute(0, 3, 1, 2)),
        ("tl.trans(x, 1, 0, 2).reshape(16, 4)", lambda x: x.transpose(1, 2).reshape(3, 16, 4)),
        ("tl.join(x, x * 2)", lambda x: torch.stack([x, x * 2], -1)),
        ("tl.split(x)[0] - tl.split(x)[1]", lambda x: x[..., 0] - x[..., 1]),
        ("tl.interleave(x, -x)", lambda x: torch.stack([x, -x], -1).flatten(-2)),
        ("tl.flip(x, 1)", lambda x: x.flip(2)),
        (
            "tl.sort(x.reshape(4, 16), descending=True)",
            lambda x: x.view(3, 4, 16).sort(descending=True)[0],
        ),
        ("tl.topk(tl.ravel(x), 8)", lambda x: x.flatten(1).topk(8)[0]),
        ("tl.max(x, 1, keep_dims=True) + x", lambda x: x.amax(2, keepdim=True) + x),
        ("tl.min(x)", lambda x: x.flatten(1).amin(1)),
        ("tl.argmax(x, 1)", lambda x: x.argmax(2)),
        ("tl.argmin(tl.floor(x), 0)", lambda x: x.floor().argmin(1)),  # Ties go to the first.
        ("tl.sum(x > 0, 0)", lambda x: (x > 0).sum(1)),
        ("tl.max(x > 2, 1)", lambda x: (x > 2).any(2).int()),
        (
            "tl.cumsum((x * 9).to(tl.int32), 1, reverse=True)",
            lambda x: (x * 9).int().flip(2).cumsum(2).flip(2),
        ),
        (
            "tl.sum(tl.broadcast_to(tl.max(x, 1, keep_dims=True), 4, 8, 2), 1)",
            lambda x: x.amax(2) * 8,
        ),
        (
            "tl.cumsum(tl.full((8,), 2, tl.int32)) + (tl.max(x) > 9)",
            lambda x: torch.arange(2, 18, 2).repeat(3, 1),
        ),
        (
            "tl.split(tl.broadcast_to(tl.max(x), 4, 2))[1]",
            lambda x: x.flatten(1).amax(1, True).repeat(1, 4),
        ),
    ],
)
def test_moves_and_exact_reductions(expression, function):
    x = torch.randn(3, 4, 8, 2)
    assert_gives(expression, x, expected=function(x))


def test_cat_keeps_every_element():
    x, y = torch.randn(2, 3, 8)
    expected = torch.cat([x, y], 1)
    found = apply("tl.cat(x, y, can_reorder=True)", x, y, like=expected)
    assert torch.equal(found.sort()[0], expected.sort()[0])


@pytest.mark.parametrize("axis", [0, 1])
def test_gather(axis):
    x = torch.randn(3, 8, 8)
    index = torch.randint(0, 8, (3, 4, 8) if axis == 0 else (3, 8, 4))
    assert_gives(f"tl.gather(x, y, {axis})", x, index, expected=x.gather(axis + 1, index))


def test_histogram_leaves_out_what_is_masked():
    x = torch.randint(0, 32, (3, 256), dtype=torch.int32)
    expected = torch.stack([row[row != 5].bincount(minlength=32) for row in x])
    assert_gives("tl.histogram(x, 32, x != 5)", x, expected=expected)


@pytest.mark.parametrize("bins", [8, 64])
def test_a_value_past_a_histograms_bins_wraps_round_up_to_triton_3_7(bins):
    x = torch.randint(-40, 140, (3, 256), dtype=torch.int32)
    seen = x % max(bins, 32) if Version(triton.__version__).release < (3, 8) else x
    expected = (seen[..., None] == torch.arange(bins)).sum(1)
    assert_gives(f"tl.histogram(x, {bins})", x, expected=expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("axis", [0, 1])
def test_sums_have_the_error_of_a_tree(axis, dtype):
    x = (torch.rand((3, 16, 256) if axis else (3, 256, 16)) + 1).to(dtype)
    tolerance = 4 * torch.finfo(dtype).eps  # One running bf16 sum would be off by a third.
    assert_gives(f"tl.sum(x, {axis})", x, expected=x.double().sum(axis + 1), rtol=tolerance)
    assert_gives(f"tl.cumsum(x, {axis})", x, expected=x.double().cumsum(axis + 1), rtol=tolerance)


@triton.jit
def compose(a, b, next_a, next_b):
    """Of two maps h -> a * h + b. It does not commute."""
    return a * next_a, b * next_a + next_b


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_keeps_its_order(reverse):
    a, b = torch.randint(-2, 3, (2, 3, 16, 4))
    state, states = torch.zeros(3, 4, dtype=torch.int64), torch.empty_like(a)
    for t in reversed(range(16)) if reverse else range(16):
        states[:, t] = state = a[:, t] * state + b[:, t]
    scan = f"tl.associative_scan((x, y), 0, compose, reverse={reverse})[1]"
    assert_gives(scan, a, b, expected=states, compose=compose)


@triton.jit
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@triton.jit
def shrink(x, by):
    if x > by:
        return x - by, 1
    return x * 0, 0


def test_maps_may_branch_and_loop():
    x = torch.randint(1, 9, (3, 4, 8)) * torch.randint(1, 50, (3, 4, 1))
    assert_gives("tl.map_elementwise(f, x, x * 0 + 24)", x, expected=x.gcd(x * 0 + 24), f=gcd)
    with pytest.raises(RuntimeError, match="PassManager"):  # Triton compiles no loop in a combiner.
        apply("tl.reduce(x, 1, gcd)", x, like=x[..., 0], gcd=gcd)
    y = torch.randint(0, 99, x.shape)
    assert_gives("tl.map_elementwise(f, x, y)[0]", x, y, expected=(x - y).relu(), f=shrink)


@triton.jit
def swap(first, second):
    return second, first


def test_a_map_over_packs():
    x = torch.randn(3, 256)  # Each thread must hold a whole pack.
    expected = x.view(3, -1, 2).flip(-1).view(3, -1)
    assert_gives("tl.map_elementwise(f, x, pack=2)[0]", x, expected=expected, f=swap)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.float8_e4m3fn],
)
def test_dot(dtype, batch):
    """Small whole numbers, on which every order and every tensor core is exact."""
    a = torch.randint(-4, 5, (3, *batch, 16, 32))
    b, c = torch.randint(-4, 5, (3, *batch, 32, 64)), torch.randint(-9, 9, (3, *batch, 16, 64))
    total = {torch.float64: torch.float64, torch.int8: torch.int32}.get(dtype, torch.float32)
    operands = a.to(dtype), b.to(dtype), c.to(total)
    assert_gives("tl.dot(x, y, z, out_dtype=z.dtype)", *operands, expected=(a @ b + c).to(total))


def test_dot_into_f16_and_of_a_splat():
    a = torch.randint(-4, 5, (3, 16, 16)).half()
    expression = "tl.dot(x, tl.full((16, 16), 2, tl.float16), out_dtype=tl.float16)"
    assert_gives(expression, a, expected=2 * a.sum(-1, keepdim=True).expand(3, 16, 16))


def mx_operand(element, rows):
    """Its codes, its scales, and its values in float64."""
    scales = torch.randint(124, 130, (3, rows, 2), dtype=torch.uint8)
    if element == "e2m1":
        codes = torch.randint(0, 256, (3, rows, 32), dtype=torch.uint8)
        return codes, scales, wb.mx.MXTensor(codes, scales).dequantize().double()
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}[
        element
    ]
    codes = torch.randint(-4, 5, (3, rows, 64)).to(dtype)
    return codes, scales, codes.double() * (2.0 ** (scales - 127.0)).repeat_interleave(32, -1)


@pytest.mark.parametrize(("left", "right"), [("e2m1", "e2m1"), ("e4m3", "e2m1"), ("e5m2", "e4m3")])
def test_dot_scaled(left, right):
    (a, a_scales, a_values), (b, b_scales, b_values) = mx_operand(left, 16), mx_operand(right, 32)
    expression = f"tl.dot_scaled(x, y, '{left}', z, u, '{right}')"
    assert_gives(expression, a, a_scales, b.mT, b_scales, expected=(a_values @ b_values.mT).float())


def test_dot_scaled_with_one_plain_side_and_with_nan_scales():
    a, (b, scales, values) = mx_operand("bf16", 16)[0], mx_operand("e2m1", 32)
    scales[:, 3, 1], values[:, 3] = 255, torch.nan
    expected = (a.double() @ values.mT).float()
    assert_gives("tl.dot_scaled(x, None, 'bf16', y, z, 'e2m1')", a, b.mT, scales, expected=expected)


def test_dot_scaled_packed_along_its_rows():
    (a, a_scales, left), (b, scales, values) = mx_operand("e4m3", 32), mx_operand("e2m1", 64)
    codes = torch.stack([b & 15, b >> 4], -1).flatten(-2).mT
    along_n = codes[..., ::2] | codes[..., 1::2] << 4
    expression = "tl.dot_scaled(x, u, 'e4m3', y, z, 'e2m1', rhs_k_pack=False)"
    with wb.emulate("gfx950"):
        assert_gives(expression, a, along_n, scales, a_scales, expected=(left @ values.mT).float())


def test_random_numbers_are_philox():
    """The first known answer of Random123's Philox 4x32-10: a zero key and a zero counter."""
    zeros = torch.zeros(1, 2, dtype=torch.int32)
    for word, expected in enumerate([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]):
        found = apply(f"tl.randint4x(0, x)[{word}].to(tl.uint32)", zeros, like=zeros.long())
        assert found.tolist() == [[expected] * 2]
    counters = torch.arange(3 * 4096, dtype=torch.int32).view(3, -1)
    normal = apply("tl.randn(7, x)", counters, like=counters.float())
    assert abs(normal.mean()) < 0.05
    assert abs(normal.std() - 1) < 0.05
