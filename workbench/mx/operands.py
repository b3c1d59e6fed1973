"""What a GEMM takes: a block format, ours or torchao's, or a plain tensor of narrow floats."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch

from workbench.formats.blocks import FORMATS, WHOLE
from workbench.mx.parts import as_narrow_tensor, is_wrapper, require_values
from workbench.mx.scale_orders import unswizzle_scales
from workbench.mx.tensor import MXTensor

Operand: TypeAlias = MXTensor | torch.Tensor
OperandLike: TypeAlias = Operand | np.ndarray

PLAIN_DTYPES = (
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
)
TORCHAO_ELEMENTS = {
    torch.float4_e2m1fn_x2: "mxfp4",
    torch.float8_e4m3fn: "mxfp8_e4m3",
    torch.float8_e5m2: "mxfp8_e5m2",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
}
_TORCHAO_FLOAT8 = {
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.float8_e4m3fnuz: "fp8_e4m3fnuz",
}


def as_operand(name: str, value: object) -> Operand:
    if isinstance(value, MXTensor):
        return value
    if is_wrapper(value):
        return _from_torchao(name, value)
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}; pass an MXTensor or a tensor.")
    tensor = as_narrow_tensor(name, value)
    if tensor.dtype not in PLAIN_DTYPES:
        format = ', format="int8"' if tensor.dtype == torch.int8 else ""
        packed = f"wrap packed codes with wb.mx.MXTensor({name}, scales{format})"
        real = f"pass wb.mx.quantize({name}), or convert it as your kernel does"
        is_real = tensor.is_floating_point() and tensor.itemsize > 1
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, but a plain operand is bfloat16, float16 or float8; "
            f"{real if is_real else packed}."
        )
    return tensor.detach()


def on_cpu(name: str, operand: Operand) -> Operand:
    if isinstance(operand, torch.Tensor):
        require_values(name, operand)
    return operand.to("cpu")


def tensor_scale_of(operand: Operand) -> torch.Tensor | None:
    return operand.tensor_scale if isinstance(operand, MXTensor) else None


def _from_torchao(name: str, value: Any) -> MXTensor:
    """By its attributes, so that torchao need not be imported."""
    kind = type(value).__name__
    if kind == "Float8Tensor" and value.qdata.dtype in _TORCHAO_FLOAT8:
        data, scales = value.qdata, torch.atleast_2d(value.scale)
        sides = zip((1, *data.shape)[-2:], scales.shape[-2:], strict=True)
        tile = tuple(WHOLE if count == 1 else size // count for size, count in sides)
        return MXTensor(data, scales, tile, format=_TORCHAO_FLOAT8[data.dtype])
    if kind not in ("MXTensor", "NVFP4Tensor"):
        raise TypeError(
            f"{name} is a {kind}, which has no block format that we know; pass its plain values, "
            "or give its parts to wb.mx.MXTensor."
        )
    format = FORMATS["nvfp4" if kind == "NVFP4Tensor" else TORCHAO_ELEMENTS[value.elem_dtype]]
    data, scales, block = value.qdata, value.scale, value.block_size
    if data.ndim > 1 and data.stride(-2) < data.stride(-1):
        raise ValueError(
            f"{name} is transposed, so its blocks do not run along its last axis; pass it as "
            "[rows, K], without .t()."
        )
    leading, cols = data.shape[:-1], data.shape[-1] * format.element.per_byte // block
    if value.is_swizzled_scales:  # torchao takes the rows of all matrices as one table.
        scales = unswizzle_scales(scales, "nvidia", (math.prod(leading), cols))
    gain = getattr(value, "per_tensor_scale", None)
    return MXTensor(data, scales.reshape(*leading, cols), block, format=format, tensor_scale=gain)
