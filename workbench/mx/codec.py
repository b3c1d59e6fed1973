"""`wb.mx.quantize`."""

import numpy as np
import torch

from workbench.arguments import require_choice
from workbench.formats.blocks import check_whole_blocks, checked_block
from workbench.formats.elements import E2M1
from workbench.formats.scales import SCALE_RULES
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.codec.plan import plan_quantize
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.mx.tensor import MXTensor
from workbench.tensors import as_tensor, empty, float_name
from workbench.tracing import untraceable


@untraceable
@fork_safe
def quantize(x: torch.Tensor | np.ndarray, block: int = 32, scale_rule: str = "floor") -> MXTensor:
    """Round `x` to MXFP4, in blocks along its last axis. The result is on `x`'s device.

    `scale_rule` is "floor" (the OCP standard's), "even", "rceil" or "ceil". A block that holds
    NaN or inf becomes NaN.
    """
    tensor = as_tensor("x", x)
    dtype = float_name("x's dtype", tensor.dtype)
    block = checked_block(block)
    require_choice("scale_rule", scale_rule, SCALE_RULES)
    if tensor.ndim == 0:
        raise ValueError("x has no axes; blocks run along the last one, so pass a row at least.")
    *leading, k = tensor.shape
    check_whole_blocks(k, block)

    shapes = (*leading, k // 2), (*leading, k // block)
    if tensor.is_meta:
        data, scales = (tensor.new_empty(shape, dtype=torch.uint8) for shape in shapes)
        return MXTensor(data, scales, block)

    values = tensor.detach().cpu().contiguous()
    data, scales = (empty(shape, torch.uint8) for shape in shapes)
    threshold = SCALE_RULES[scale_rule].threshold(52 if dtype == "float64" else 23)
    launch = plan_quantize(dtype, E2M1, scales.numel(), block, thread_count(), defaults.CODEC)
    launch(values=values, data=data, scales=scales, threshold=threshold)
    return MXTensor(data, scales, block).to(tensor.device)
