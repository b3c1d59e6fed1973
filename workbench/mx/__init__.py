"""MXFP4: a codec, an exact GEMM, and a judge of other people's GEMMs."""

from workbench.mx.checking import check, revealing_operands
from workbench.mx.codec import quantize
from workbench.mx.matmul import gemm
from workbench.mx.report import Report
from workbench.mx.scale_orders import swizzle_scales, unswizzle_scales
from workbench.mx.tensor import MXTensor
from workbench.mx.triton_gemm import gpu_gemm

__all__ = [
    "MXTensor",
    "Report",
    "check",
    "gemm",
    "gpu_gemm",
    "quantize",
    "revealing_operands",
    "swizzle_scales",
    "unswizzle_scales",
]
