"""Forms that public kernels take, each in a small kernel of our own."""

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
