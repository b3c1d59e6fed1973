"""A Helion kernel with two configurations."""

import helion
import helion.language as hl
import torch


@helion.kernel(configs=[helion.Config(block_sizes=[rows, 16, 16]) for rows in (16, 32)])
def matmul(a, b):
    out = torch.empty([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for depth in hl.tile(a.size(1)):
            total = torch.addmm(total, a[rows, depth], b[depth, columns])
        out[rows, columns] = total
    return out
