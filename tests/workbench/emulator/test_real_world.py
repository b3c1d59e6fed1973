"""Forms that public kernels take, each in a small kernel of our own."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def unbatch_kernel(x_desc, out_ptr, ROWS: tl.constexpr, COLS: tl.constexpr):
    batch = tl.program_id(0)
    tile = x_desc.load([batch, 0, 0]).reshape(ROWS, COLS)
    rows = batch * ROWS + tl.arange(0, ROWS)
    tl.store(out_ptr + rows[:, None] * COLS + tl.arange(0, COLS), tile)


def test_descriptor_load_that_drops_its_batch_axis(gpu):
    x = torch.randn(3, 5, 16, device="cuda")
    out = torch.empty(3, 8, 16, device="cuda")
    unbatch_kernel[(3,)](TensorDescriptor.from_tensor(x, [1, 8, 16]), out, 8, 16)
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 0, 0, 3)))


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"out_dtype": torch.float32})]
)
def test_product_whose_operands_are_all_keywords(gpu, dtype, options):
    a, b = torch.randint(-99, 99, (2, 8, 8), device="cuda").to(dtype)
    total = torch.ones(8, 8, device="cuda")
    torch.addmm(input=total, mat1=a, mat2=b, alpha=2, out=total, **options)
    assert torch.equal(total, 1 + 2 * a.float() @ b.float())


def test_out_dtype_holds_under_autocast(gpu):
    a, b = torch.randint(-99, 99, (2, 8, 8), device="cuda").bfloat16()
    with torch.autocast("cuda", torch.bfloat16):
        product = torch.mm(a, b, torch.float32)
    torch.testing.assert_close(product, a.float() @ b.float(), rtol=0, atol=0)
