"""What `wb.softmax` promises, on every backend."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

import workbench as wb
from tests.softmax_cases import assert_gradient, assert_softmax, gradient_of

INF, NAN = float("inf"), float("nan")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


@pytest.fixture(params=["numba", "reference", pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([-INF, -INF, 0, 0], [0, 0, 0.5, 0.5]),
        ([-INF] * 4096 + [0, 0], [0] * 4096 + [0.5, 0.5]),
        ([0, 0, 0], [1 / 3] * 3),
        ([5.0] * 128, [0.0078125] * 128),
        ([3e38, -3e38, 3e38, 0], [0.5, 0, 0.5, 0]),
    ],
)
def test_exact_rows(backend, row, expected):
    result = wb.softmax(torch.tensor([row, row], dtype=torch.float32), backend=backend)
    assert torch.equal(result, torch.tensor([expected, expected]))


@pytest.mark.parametrize("masked_rows", ["nan", "zero"])
@pytest.mark.parametrize("width", [2, 77])
def test_special_rows_leave_the_others_alone(backend, masked_rows, width):
    x = torch.randn(5, width)
    x[1] = x[3] = -INF
    x[2, 0], x[3, 0] = INF, NAN
    result = wb.softmax(x, backend=backend, masked_rows=masked_rows)
    assert result[2:4].isnan().all()
    assert result[1].isnan().all() if masked_rows == "nan" else (result[1] == 0).all()
    assert_softmax(result, x, masked_rows=masked_rows)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 512), (torch.float16, 65536)])
def test_sixteen_bit_sums_do_not_stall(backend, dtype, width):
    assert (wb.softmax(torch.zeros(2, width, dtype=dtype), backend=backend) == 1 / width).all()


VIEWS = {
    "transposed": lambda x: x[0].T,
    "sliced": lambda x: x[:, 1::2, 3:40:3],
    "expanded rows": lambda x: x[0, 0].expand(5, -1),
    "expanded columns": lambda x: x[0, :, :1].expand(-1, 9),
    "off by one": lambda x: x.flatten()[1:451].view(10, 45),
    "permuted": lambda x: x.permute(2, 0, 1)[:9],
    "rank 5": lambda x: x.view(3, 2, 5, 5, 9)[:2, :, 1:3, ::2],
    "lazily negated": lambda x: torch._neg_view(x[0]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_along_every_axis(backend, view):
    x = VIEWS[view](torch.randn(3, 10, 45))
    for dim in range(-1, x.ndim - 1):
        assert_softmax(wb.softmax(x, dim, backend=backend), x, dim)


@pytest.mark.parametrize("shape", [(4, 0), (0, 4), ()])
def test_empty_and_scalar_shapes_follow_torch(backend, shape):
    x = torch.randn(shape)
    assert torch.equal(wb.softmax(x, backend=backend), torch.softmax(x, -1))


@pytest.mark.parametrize("dim", [0, 1])
def test_in_place(backend, dim):
    x = torch.randn(13, 45)
    original = x.clone()
    assert wb.softmax(x, dim, out=x, backend=backend) is x
    assert_softmax(x, original, dim)


def test_interleaved_out_is_no_overlap(backend):
    buffer = torch.randn(4, 40)
    original = buffer.clone()
    wb.softmax(buffer[:, ::2], out=buffer[:, 1::2], backend=backend)
    assert_softmax(buffer[:, 1::2], original[:, ::2])
    assert torch.equal(buffer[:, ::2], original[:, ::2])


def test_gradient(backend):
    x = torch.randn(3, 9, dtype=torch.float64, requires_grad=True)
    weights = torch.randn(3, 9, dtype=torch.float64)
    (ours,) = torch.autograd.grad(wb.softmax(x, backend=backend), x, weights)
    torch.testing.assert_close(ours, torch.autograd.grad(x.softmax(-1), x, weights)[0])


@pytest.mark.parametrize("view", VIEWS)
def test_gradients_of_views_and_from_views(backend, view):
    x, g = (VIEWS[view](torch.randn(3, 10, 45)) for _ in range(2))
    for dim in range(x.ndim):
        y, found = gradient_of(x, g, dim, backend=backend)
        wanted = torch._softmax_backward_data(g.double(), y.double(), dim, torch.float64)
        torch.testing.assert_close(found, wanted.float())


def test_gradients_without_memory_of_their_own(backend):
    x = torch.randn(3, 40, dtype=torch.float64, requires_grad=True)
    y, batch = wb.softmax(x, backend=backend), torch.randn(2, 3, 40, dtype=torch.float64)
    (found,) = torch.autograd.grad(y, x, batch, is_grads_batched=True, retain_graph=True)
    assert_gradient(found[1], y, batch[1])
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype)
    assert not torch.autograd.grad(y, x, zeros)[0].any()


@pytest.mark.parametrize("shape", [(4, 9), (2048, 1024)])
def test_a_gradient_may_be_changed_in_place(shape):
    x = torch.randn(shape, requires_grad=True)
    (gradient,) = torch.autograd.grad(wb.softmax(x).square().sum(), x)
    wanted = gradient + x
    torch.testing.assert_close(gradient.detach_().add_(x), wanted)


def test_gradient_from_a_result_that_was_saved_negated(backend):
    x, g = torch.randn(3, 40, requires_grad=True), torch.randn(3, 40)
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch._neg_view):
        y = wb.softmax(x, backend=backend)
    assert_gradient(torch.autograd.grad(y, x, g)[0], y, g)


@pytest.mark.parametrize("shape", [(4, 0), (0, 4), ()])
def test_gradients_of_empty_and_scalar_shapes(backend, shape):
    found = gradient_of(torch.randn(shape), torch.ones(shape), backend=backend)[1]
    assert torch.equal(found, torch.zeros(shape))


def test_a_remembered_call_is_checked_again():
    buffer = torch.randn(3, 4, 8)
    x, out = buffer[0], buffer[2]
    assert wb.softmax(x, out=out) is out
    for view in (torch._neg_view(x), x.reshape(8, 4).T, x[:1].expand(4, 8)):
        assert_softmax(wb.softmax(view, out=out), view)
    for bad, message in [
        (buffer.view(-1)[1:33].view(4, 8), "overlaps"),
        (out.view(8, 4), "shape"),
        (out.view(torch.int32), "dtype"),
        (out.clone().requires_grad_(), "gradient"),
        (torch._neg_view(out), "negated"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wb.softmax(x, out=bad)


def test_second_gradient():
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(wb.softmax, x)


def test_autograd_notices_a_write_through_out():
    saved = torch.randn(2, 8)
    product = (torch.ones(2, 8, requires_grad=True) * saved).sum()
    wb.softmax(saved, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


ARRAYS = {
    "plain": lambda x: x,
    "reversed": lambda x: x[::-1, ::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": lambda x: np.broadcast_to(x[0], x.shape),
    "Fortran": np.asfortranarray,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ARRAYS)
def test_numpy_in_numpy_out(kind):
    x = ARRAYS[kind](torch.randn(9, 40).numpy())
    result = wb.softmax(x)
    assert isinstance(result, np.ndarray)
    assert_softmax(torch.from_numpy(result), torch.from_numpy(x.astype(np.float32).copy()))


@pytest.mark.parametrize("kind", ["plain", "reversed", "big-endian"])
def test_numpy_out_is_written(kind):
    x, out = torch.randn(9, 40), ARRAYS[kind](np.zeros((9, 40), np.float32))
    assert wb.softmax(x.numpy(), out=out) is out
    assert_softmax(torch.from_numpy(out.astype(np.float32).copy()), x)


BUFFER = torch.zeros(64)
X = BUFFER[:16].view(4, 4)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([1.0], {}, TypeError, "x is a list"),
        (torch.ones(2, dtype=torch.int32), {}, TypeError, "torch.int32"),
        (np.ones(2, np.complex64), {}, TypeError, "complex64"),
        (np.ma.masked_array([1.0]), {}, TypeError, "MaskedArray"),
        (X.to_sparse(), {}, TypeError, "sparse"),
        (X, {"out": X.to_sparse()}, TypeError, "sparse"),
        (torch._efficientzerotensor((4, 4)), {}, ValueError, "no memory"),
        (X, {"dim": 2}, ValueError, "dim = 2"),
        (X, {"dim": 1.0}, TypeError, "dim = 1.0"),
        (X, {"backend": "cuda"}, ValueError, "backend = 'cuda'"),
        (X.to("meta"), {"backend": "numba"}, ValueError, "on meta"),
        (X, {"masked_rows": "skip"}, ValueError, "masked_rows = 'skip'"),
        (X, {"vector_bits": 16}, ValueError, "from 32"),
        (X, {"vector_bits": 96}, ValueError, "power of two"),
        (X, {"vector_bits": 1024}, ValueError, "wider than this CPU"),
        (X, {"out": torch.zeros(4, 5)}, ValueError, r"shape \(4, 5\)"),
        (X, {"out": torch.zeros(4, 4).half()}, TypeError, "float16"),
        (X, {"out": np.zeros((4, 4), np.float32)}, TypeError, "same kind"),
        (X, {"out": X.to("meta")}, ValueError, "one device"),
        (X, {"out": BUFFER[1:17].view(4, 4)}, ValueError, "partly overlaps"),
        (X, {"out": X.T}, ValueError, "partly overlaps"),
        (X, {"out": torch.zeros(4).expand(4, 4)}, ValueError, "share memory"),
        (X.clone().requires_grad_(), {"out": X}, ValueError, "gradient"),
        (X.numpy(), {"out": np.broadcast_to(X.numpy(), (4, 4))}, ValueError, "read-only"),
        (X.numpy()[::-1], {"out": BUFFER.numpy()[1:17].reshape(4, 4)}, ValueError, "overlaps"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(x, options, error, message):
    with pytest.raises(error, match=message):
        wb.softmax(x, **options)
    assert not BUFFER.any()


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_no_layout_but_the_strided_one_reaches_a_kernel():
    others = [X.to_sparse_csr(), torch.nested.nested_tensor([X, X])]
    for other in others + ([X.to_mkldnn()] if torch.backends.mkldnn.is_available() else []):
        for x, out in ((other, None), (X, other)):
            with pytest.raises(TypeError, match="pass a dense tensor"):
                wb.softmax(x, out=out)
