"""Which operations on f32 take a subnormal as zero, and give zero in place of one.

Triton links NVIDIA's libdevice in its flush-to-zero mode, and most of `tl.math` calls into it.
`tl.exp`, `/` and plain arithmetic do not. On AMD only the bare transcendental instructions flush.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.native.arithmetic import without_subnormals
from workbench.triton_support.specialization import Specialization

_FLUSHING = {
    "cuda": {f"math.{name}" for name in ("ceil", "erf", "exp2", "floor", "rsqrt", "sin", "sqrt")},
    "hip": {
        *("math.exp2", "math.rsqrt", "math.sqrt"),
        *("__triton_hip_fast_expf", "__triton_hip_fast_tanhf"),
    },
}
_KEEPING_IN_LIBDEVICE = {  # These scale their operand or their result, or work on its bits.
    f"__nv_{name}"
    for names in (
        "expf exp10f logf log2f log10f erfinvf fdimf rhypotf rnorm3df rnorm4df cbrtf rcbrtf",
        "copysignf logbf ilogbf ldexpf scalbnf",
        "float_as_int float_as_uint int_as_float uint_as_float",
    )
    for name in names.split()
}
_GIVING_SUBNORMALS = {f"__nv_{name}" for name in ("fmodf", "remainderf", "tgammaf")}


def flushed(x: Array, least: float = 2.0**-126) -> Array:
    """`x`, with a zero of the same sign for each magnitude under `least`."""
    flat: Array = without_subnormals(x.ravel(), x.dtype.type(least))
    return flat.reshape(x.shape)


def flushing(
    function: Callable[..., Any], op: Operation, kernel: Specialization
) -> Callable[..., Any]:
    """`function`, treating subnormals as the target does in `op`."""
    if not _flushes(name := op.attributes.get("symbol", op.name), kernel):
        return function

    def if_f32(x: Array) -> Array:
        return flushed(x) if x.dtype == np.float32 else x

    def next_after(x: Array, y: Array) -> Array:
        x, y = flushed(x), flushed(y)
        least = np.copysign(np.float32(2.0**-126), y)
        return np.where((x == 0) & (np.abs(y) > 0), least, flushed(function(x, y)))

    if name == "__nv_nextafterf":
        return next_after
    if name in ("math.exp2", "__nv_exp2f"):  # It gives 1 for a subnormal, as it does for 0.
        return lambda x: if_f32(function(x))
    finish = np.asarray if name in _GIVING_SUBNORMALS else if_f32
    return lambda *operands: finish(function(*map(if_f32, operands)))


def _flushes(name: str, kernel: Specialization) -> bool:
    if getattr(kernel.options, "allow_flush_denorm", False):  # AMD's launch option.
        return True
    if not getattr(kernel.options, "enable_reflect_ftz", True):  # NVIDIA's.
        return False
    if name.startswith("__nv_"):
        return name not in _KEEPING_IN_LIBDEVICE
    return name in _FLUSHING[kernel.target.backend]
