"""Block formats: a codec, an exact GEMM, a judge of other people's GEMMs, and checkpoint files."""

from workbench.mx.checking.judge import check
from workbench.mx.checking.report import Report
from workbench.mx.checking.revealing import revealing_operands
from workbench.mx.codec import quantize
from workbench.mx.files.checkpoints import contents, load, save
from workbench.mx.matmul import gemm
from workbench.mx.scale_orders import swizzle_scales, unswizzle_scales
from workbench.mx.tensor import MXTensor
from workbench.mx.triton_gemm import gpu_gemm

__all__ = [
    "MXTensor",
    "Report",
    "check",
    "contents",
    "gemm",
    "gpu_gemm",
    "load",
    "quantize",
    "revealing_operands",
    "save",
    "swizzle_scales",
    "unswizzle_scales",
]
