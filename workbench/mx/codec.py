"""`wb.mx.quantize`."""

import numpy as np
import torch

from workbench.arguments import require_choice
from workbench.formats.blocks import (
    FORMATS,
    Block,
    BlockFormat,
    block_for,
    check_whole_blocks,
    checked_format,
)
from workbench.formats.elements import INT8, ElementFormat
from workbench.formats.scales import FLOAT_RECIPES, LEAST_FLOAT_SCALE, FloatRecipe
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.codec.plan import plan_quantize
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.mx.float_scales import by_element, largest_in_blocks
from workbench.mx.parts import Bytes, as_tensor_scale, is_wrapper
from workbench.mx.tensor import MXTensor
from workbench.tensors import as_tensor, empty, float_name
from workbench.tracing import untraceable

_LEAST_TENSOR_SCALE = 2.0**-117  # Below it, the recipes' own float32 steps leave their range.


@untraceable
@fork_safe
def quantize(
    x: torch.Tensor | np.ndarray,
    block: Block | None = None,
    scale_rule: str | None = None,
    *,
    format: str | BlockFormat = "mxfp4",
    tensor_scale: float | Bytes | None = None,
) -> MXTensor:
    """Round `x` to a block format, along its last axis. The result is on `x`'s device.

    `format` is "mxfp4", "nvfp4", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3" or "mxfp6_e3m2", and
    `block` defaults to its own. `scale_rule` is "floor" (the default, and the OCP standard's),
    "even", "rceil" or "ceil". For NVFP4 it is "torchao" (the default) or "modelopt", and
    `tensor_scale` comes from `x`'s largest magnitude unless it is given.

    "fp8_e4m3", "fp8_e5m2", "fp8_e4m3fnuz" and "int8" have float32 scales. Their `block` is (rows,
    columns), where -1 is a whole axis, and their `scale_rule` is "amax" (the default), "ue8m0",
    "deepseek", "deepseek_ue8m0", "vllm" or "compressed-tensors".

    A block that holds NaN or inf becomes NaN.
    """
    if is_wrapper(x) or isinstance(x, MXTensor):
        raise TypeError(
            f"x is a {type(x).__name__}; pass its plain values, such as x.dequantize()."
        )
    if isinstance(block, str):
        raise TypeError(f"block = {block!r} is not an integer; name a format with format=.")
    tensor = as_tensor("x", x).detach()
    float_name("x's dtype", tensor.dtype)
    format = checked_format(format)
    block, scale_rule = block_for(format, block), checked_rule(format, scale_rule)
    if tensor.ndim == 0:
        raise ValueError("x has no axes; blocks run along the last one, so pass a row at least.")
    *leading, k = tensor.shape
    gain = as_tensor_scale(tensor_scale, format, tensor)
    if format.has_float_scales:
        values = tensor.float() if tensor.is_meta else tensor.cpu().float()
        scales = float_scales_for(
            largest_in_blocks(values.abs(), block), format.element, FLOAT_RECIPES[scale_rule]
        )
        return encoded(values, scales, block, format).to(tensor.device)

    check_whole_blocks(k, block)
    shapes = (*leading, k // format.element.per_byte), (*leading, k // block)
    if tensor.is_meta:
        data, scales = (tensor.new_empty(shape, dtype=torch.uint8) for shape in shapes)
        gain = tensor.new_empty(()) if gain is None and format.has_tensor_scale else gain
        return MXTensor(data, scales, block, format=format, tensor_scale=gain)

    values = tensor.cpu().contiguous()
    data, scales = (empty(shape, torch.uint8) for shape in shapes)
    if format.has_tensor_scale:
        values = values.float() if values.dtype == torch.float64 else values
        gain = _tensor_scale_for(values, format) if gain is None else _usable(gain.cpu())
    _encode(values, MXTensor(data, scales, block, format=format), scale_rule, gain)
    return MXTensor(data, scales, block, format=format, tensor_scale=gain).to(tensor.device)


def checked_rule(format: BlockFormat, scale_rule: str | None) -> str:
    rules = format.scale_rules
    if scale_rule is None:
        return rules[0]
    if scale_rule not in rules and any(scale_rule in each.scale_rules for each in FORMATS.values()):
        raise ValueError(
            f"scale_rule = {scale_rule!r} is not for {format}; use {', '.join(rules)}."
        )
    require_choice("scale_rule", scale_rule, rules)
    return scale_rule


def float_scales_for(
    amax: torch.Tensor, element: ElementFormat, recipe: FloatRecipe
) -> torch.Tensor:
    """From each block's largest magnitude."""
    amax = amax.clamp(min=recipe.least_amax)
    scales = (amax / recipe.largest(element)).clamp_(min=LEAST_FLOAT_SCALE)
    if recipe.is_power_of_two:
        fractions = torch.frexp(scales)[0]
        scales = scales.where(fractions == 0.5, scales / fractions)
    return scales.masked_fill_(amax == 0, 1).masked_fill_(~amax.isfinite(), torch.nan)


def encoded(
    values: torch.Tensor, scales: torch.Tensor, block: Block, format: BlockFormat
) -> MXTensor:
    """float32 `values` under these float scales. A block whose scale is NaN gets zeros."""
    element = format.element
    ratios = (values / by_element(scales, block, values.shape)).nan_to_num_(0)
    ratios.clamp_(-element.largest - (element == INT8), element.largest)
    ratios = ratios.round_() if element == INT8 else ratios
    codes = ratios.to(getattr(torch, element.dtype_name), memory_format=torch.contiguous_format)
    return MXTensor(codes, scales.contiguous(), block, format=format)


def _encode(values: torch.Tensor, out: MXTensor, rule: str, gain: torch.Tensor | None) -> None:
    if gain is not None and gain.ndim:
        for index in np.ndindex(*values.shape[:-2]):
            _encode(values[index], out[index], rule, gain[index].reshape(()))
        return
    dtype, blocks = float_name("x's dtype", values.dtype), values.numel() // out.block
    launch = plan_quantize(
        dtype, out.format, rule, blocks, out.block, thread_count(), defaults.CODEC
    )
    extra = {} if gain is None else {"tensor_scale": float(gain)}
    launch(values=values, data=out.data, scales=out.scales, **extra)


def _tensor_scale_for(values: torch.Tensor, format: BlockFormat) -> torch.Tensor:
    """It gives the largest finite magnitude the largest scale and the largest code."""
    assert format.scale.element is not None
    ends = torch.stack(values.aminmax()) if values.numel() else values.new_zeros(1)
    if not ends.isfinite().all():
        ends = torch.stack(values.nan_to_num(0, 0, 0).aminmax())
    largest = ends.abs().max().float()
    scale = largest / (format.element.largest * format.scale.element.largest)
    return scale.clamp(min=_LEAST_TENSOR_SCALE) if largest else torch.ones_like(largest)


def _usable(gain: torch.Tensor) -> torch.Tensor:
    is_usable = (gain >= _LEAST_TENSOR_SCALE) & (gain <= 1 / _LEAST_TENSOR_SCALE)
    if not is_usable.all():
        raise ValueError(
            f"tensor_scale = {float(gain[~is_usable][0]):g} is not from 2^-117 to 2^117; pass the "
            "largest magnitude over 2688, or leave it out."
        )
    return gain
