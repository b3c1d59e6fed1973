"""Block formats: a codec, an exact GEMM, judges of GEMMs and quantizers, and checkpoint files."""

from workbench.mx.checking.judge import check
from workbench.mx.checking.quantizers.judge import check_quantizer
from workbench.mx.checking.quantizers.revealing import revealing_values
from workbench.mx.checking.report import QuantizerReport, Report
from workbench.mx.checking.revealing import revealing_operands
from workbench.mx.codec import quantize
from workbench.mx.files.checkpoints import contents, load, save
from workbench.mx.matmul import gemm
from workbench.mx.scale_orders import swizzle_scales, unswizzle_scales
from workbench.mx.tensor import MXTensor
from workbench.mx.triton_gemm import gpu_gemm

__all__ = [
    "MXTensor",
    "QuantizerReport",
    "Report",
    "check",
    "check_quantizer",
    "contents",
    "gemm",
    "gpu_gemm",
    "load",
    "quantize",
    "revealing_operands",
    "revealing_values",
    "save",
    "swizzle_scales",
    "unswizzle_scales",
]
