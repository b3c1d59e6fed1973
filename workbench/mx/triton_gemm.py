"""The Triton MXFP4 GEMM: a worked example of a kernel under test."""

import torch

from workbench.codegen.launching import launching
from workbench.formats.blocks import MXFP4
from workbench.mx.operands import as_operand
from workbench.mx.parts import is_wrapper
from workbench.mx.shapes import output_shape
from workbench.mx.tensor import MXTensor
from workbench.tracing import untraceable
from workbench.triton_support.targets import FP4_TARGETS, TARGETS

_BLOCK = 32
_MAX_SIDE = 2**24  # Offsets within a tile of 128 rows are 32-bit.
_NATIVE_ARCHITECTURES = [TARGETS[name].arch for name in FP4_TARGETS]
_OUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@untraceable
def gpu_gemm(a: MXTensor, b: MXTensor, *, out_dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """[M, K] × [N, K] → [M, N], added in f32 as a real kernel does: `gemm` is the exact one.

    sm_100 and gfx950 use their scaled FP4 instructions. Elsewhere the kernel decodes to bf16.
    On CPU tensors it runs in the emulator.
    """
    a, b = _as_packed("a", a), _as_packed("b", b)
    operands = [*_data_and_scales("a", a), *_data_and_scales("b", b)]
    shape = output_shape(a, b)
    if out_dtype not in _OUT_DTYPES:
        raise ValueError(f"out_dtype = {out_dtype!r} is not supported; pass one of {_OUT_DTYPES}.")

    out = torch.empty(shape, dtype=out_dtype, device=a.device)
    if out.numel() == 0 or a.shape[1] == 0:
        return out.zero_()
    with launching(out.device) as gpu:
        from workbench.kernels.gpu.mx_gemm import launch

        if gpu is not None:
            launch(operands, out, gpu.arch in _NATIVE_ARCHITECTURES, gpu.warp_size)
    return out


def _as_packed(name: str, value: object) -> MXTensor:
    operand = as_operand(name, value) if is_wrapper(value) else value
    if not isinstance(operand, MXTensor):
        raise TypeError(f"{name} is a {type(operand).__name__}; make it with wb.mx.quantize.")
    return operand


def _data_and_scales(name: str, operand: MXTensor) -> tuple[torch.Tensor, torch.Tensor]:
    if operand.format != MXFP4:
        raise ValueError(f"{name} is {operand.format}; this kernel takes mxfp4, so use wb.mx.gemm.")
    if len(operand.shape) != 2 or max(operand.shape) > _MAX_SIDE:
        raise ValueError(
            f"{name} has shape {tuple(operand.shape)}; pass one matrix of at most {_MAX_SIDE:,} a "
            "side, or use wb.mx.gemm."
        )
    if operand.scales is None or operand.block != _BLOCK:
        found = "no scales" if operand.scales is None else f"block = {operand.block}"
        raise ValueError(f"{name} has {found}; quantize it with block={_BLOCK}, or use wb.mx.gemm.")
    return operand.data.contiguous(), operand.scales.contiguous()
