"""torch's own operators on "GPU" tensors, against float64 on the CPU."""

import pytest
import torch
from torch.nn import functional

import workbench as wb
from workbench.emulator.fake_cuda import widening

pytestmark = pytest.mark.usefixtures("gpu")


def random(*shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def assert_rounded_once(got, exact):
    """Float32's own error may tip a few elements that lie near a tie."""
    assert got.is_cuda
    assert (got.cpu() != exact.to(got.dtype)).double().mean() < 0.02
    torch.testing.assert_close(got.cpu(), exact.to(got.dtype))


ROUNDED_ONCE = {
    "a number": (lambda x: x + 0.1234, [(64, 64)]),
    "from a number": (lambda x: 0.1234 - x, [(64, 64)]),
    "in place": (lambda x: x.clone().sub_(0.1234), [(64, 64)]),
    "linear": (functional.linear, [(4, 8, 300), (16, 300), (16,)]),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 9, 300), (2, 17, 300)]),
    "convolution": (functional.conv1d, [(2, 40, 64), (8, 40, 5)]),
    "layer norm": (lambda x, *p: functional.layer_norm(x, (64,), *p), [(300, 64), (64,), (64,)]),
    "group norm": (lambda x, *p: functional.group_norm(x, 4, *p), [(9, 64, 50), (64,), (64,)]),
    "embedding": (lambda w: functional.embedding(torch.arange(999).to(w.device) % 4, w), [(4, 64)]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ROUNDED_ONCE)
def test_16_bit_operators_round_once_forward_and_backward(name, dtype):
    function, shapes = ROUNDED_ONCE[name]
    given = [random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    narrow = [x.cuda().requires_grad_() for x in given]
    wide = [x.double().requires_grad_() for x in given]
    got, exact = function(*narrow), function(*wide)
    got.backward(gradient := random(*got.shape, dtype=dtype, seed=9).cuda())
    exact.backward(gradient.cpu().double())
    assert got.dtype == dtype
    assert_rounded_once(got, exact)
    for x, reference in zip(narrow, wide, strict=True):
        assert_rounded_once(x.grad, reference.grad)


@pytest.mark.parametrize("most", [15000, 1 << 20])
def test_log_softmax_rounds_once_and_its_gradient_starts_from_that(monkeypatch, most):
    monkeypatch.setattr(widening, "_MOST_ROW_ELEMENTS", most)
    x, gradient = random(4, 5000).cuda().requires_grad_(), random(4, 5000, seed=1)
    (y := x.log_softmax(1)).backward(gradient.cuda())
    assert_rounded_once(y, x.cpu().double().log_softmax(1))
    total = gradient.double().sum(1, keepdim=True)
    assert_rounded_once(x.grad, gradient - y.cpu().double().exp() * total)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("shape", [(3001, 4), (3, 4, 31, 33), (4,)])
@pytest.mark.parametrize("weight", [None, [0.5, 1, 2, 4]])
def test_a_loss_is_summed_in_f32(reduction, shape, weight):
    def loss(x):
        weights = weight and x.new_tensor(weight)
        return functional.nll_loss(
            x, target.to(x.device), weights, ignore_index=2, reduction=reduction
        )

    x = -random(*shape).abs()
    target = x.argmax(min(x.ndim - 1, 1)) * (x.ndim > 1)
    assert_rounded_once(loss(x.cuda()), loss(x.double()))


@pytest.mark.parametrize(
    "divide",
    [
        lambda x: x / 13,
        lambda x: x.int() / torch.tensor(13),
        lambda x: x.clone().div_(13.0),
        lambda x: x.clone().__itruediv__(13),
        lambda x: torch.true_divide(x, 13, out=x.new_empty(0)),
    ],
)
def test_a_division_by_a_number_multiplies_by_its_reciprocal(divide):
    x = torch.tensor([169.0])
    assert (divide(x).item(), divide(x.cuda()).item()) == (13, 13 + 2**-20)


def test_other_divisions_are_exact():
    x = torch.tensor([169.0, 0.0], device="cuda")
    assert (x / torch.tensor(13, device="cuda"))[0] == x.div(13, rounding_mode="floor")[0] == 13
    assert str((x / 0).tolist()) == "[inf, nan]"


def test_cpu_tensors_keep_the_cpus_arithmetic():
    x = random(4, 5000)
    inside = x.log_softmax(1), x + 0.1234
    with wb.emulator.emulation.suspended():
        assert all(map(torch.equal, inside, (x.log_softmax(1), x + 0.1234)))


@pytest.mark.parametrize(("batch", "m", "n"), [((), 37, 5), ((), 1, 41), ((3,), 7, 9)])
def test_a_large_product_is_computed_in_parts(monkeypatch, batch, m, n):
    monkeypatch.setattr(widening, "_MOST_ELEMENTS", 50)
    c, a, b = random(n), random(*batch, m, 20), random(*batch, 20, n)
    function, exact = (
        torch.baddbmm if batch else torch.addmm,
        3 * c.double() + a.double() @ b.double(),
    )
    out = torch.empty(0, dtype=a.dtype, device="cuda")
    assert function(c.cuda(), a.cuda(), b.cuda(), beta=3, out=out) is out
    assert_rounded_once(out, exact)


def test_products_refuse_what_they_did():
    a = random(4, 4).cuda()
    with pytest.raises(RuntimeError, match="same dtype"):
        a @ a.half()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ a[:3]
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.mm(a, a, out_dtype=torch.float16)


@pytest.mark.parametrize(
    ("rows_a", "rows_b", "depth"), [(256, 256, 512), (1, 1, 512), (1, 128, 128), (1, 1, 128)]
)
def test_scaled_mm(rows_a, rows_b, depth):
    a, b = (random(256, 512, dtype=torch.float8_e4m3fn, seed=seed) for seed in (0, 1))
    scales = [random(256 // rows, 512 // depth).float().exp() for rows in (rows_a, rows_b)]
    left, right = (
        x.double() * torch.kron(scale, torch.ones(rows, depth))
        for x, scale, rows in zip((a, b), scales, (rows_a, rows_b), strict=True)
    )
    scales = [x.T.contiguous().T if len(x) == 256 else x for x in scales]
    operands = a.cuda(), b.cuda().T, scales[0].cuda(), scales[1].cuda().T
    got = torch._scaled_mm(*operands, out_dtype=torch.float32)
    assert (got.cpu() - left @ right.T).norm() < 1e-6 * got.norm().item()
    with pytest.raises(RuntimeError, match="row-major and column-major"):
        torch._scaled_mm(operands[0], b.cuda().T.contiguous(), *operands[2:])


def test_histc_counts_integers():
    x = torch.tensor([0, 3, 3, 1, 7], dtype=torch.int32, device="cuda")
    counts = torch.histc(x, bins=4, max=3)
    assert (counts.tolist(), counts.dtype) == ([1, 1, 0, 2], torch.int32)


@pytest.mark.parametrize("shape", [(2, 5, 5), (3, 6), (6, 3)])
def test_lu_without_pivoting(shape):
    x = random(*shape, dtype=torch.float64).cuda()
    permutation, lower, upper = torch.linalg.lu(x, pivot=False)
    assert not permutation.numel()
    torch.testing.assert_close(lower.tril() @ upper.triu(), x)
    assert torch.linalg.lu_factor_ex(torch.ones(3, 3, device="cuda"), pivot=False).info == 2
