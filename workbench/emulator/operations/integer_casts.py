"""Casts from floats to integers.

LLVM leaves them undefined for NaN and outside the integer's range. Each vendor's instructions
saturate, but have only some widths. The compiler picks one, and cuts or extends its result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode
from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import DTYPES, Array, as_bits
from workbench.emulator.operations.registry import Run, operation
from workbench.triton_support.specialization import Specialization

DType = np.dtype[Any]


def saturated(x: Array, dtype: DType) -> Array:
    """Round toward zero and hold to the range. NaN gives 0."""
    limits = np.iinfo(dtype)
    inside = np.where((x >= limits.min) & (x < float(limits.max + 1)), x, 0).astype(dtype)
    inside[x < limits.min] = limits.min
    inside[x >= float(limits.max + 1)] = limits.max
    return inside


def _on_nvidia(x: Array, source: str, dtype: DType) -> Array:
    """`cvt.rzi` gives at least 16 bits. With 64 on either side, NaN sets just the top bit."""
    result = saturated(x, np.dtype(f"{dtype.kind}{max(dtype.itemsize, 2)}"))
    if source == "f64" or dtype.itemsize == 8:
        bits = as_bits(result)
        bits[np.isnan(x)] = np.iinfo(bits.dtype).min
    return result.astype(dtype)


def _on_amd(x: Array, source: str, dtype: DType) -> Array:
    """`v_cvt` gives 32 bits, or 16 from f16. A byte is cut from a signed result, whatever it is."""
    if dtype.itemsize == 8 and source != "f16":
        return _in_halves(x, dtype)
    kind = "i" if dtype.itemsize == 1 else dtype.kind
    size = 2 if source == "f16" and dtype.itemsize <= 2 else 4
    return saturated(x, np.dtype(f"{kind}{size}")).astype(dtype)


def _in_halves(x: Array, dtype: DType) -> Array:
    """Each half saturates by itself. A signed result is made from the magnitude of an f32."""
    by_magnitude = dtype.kind == "i" and x.dtype == np.float32
    whole = np.trunc(np.abs(x) if by_magnitude else x)
    high = np.floor(whole * 2.0**-32)
    upper = saturated(high, np.dtype("u4" if by_magnitude else f"{dtype.kind}4"))
    lower = saturated(whole - high * 2.0**32, np.dtype("u4"))
    result: Array = upper.astype(np.int64) << 32 | lower
    return (np.where(x < 0, -result, result) if by_magnitude else result).astype(dtype)


CONVERSIONS: dict[str, Callable[[Array, str, DType], Array]] = {"cuda": _on_nvidia, "hip": _on_amd}
"""Each backend's conversion takes the decoded values, their type in the IR and the integer's."""


def _integer_type(op: Operation) -> DType:
    kind = "u" if op.name == "arith.fptoui" else "i"
    return np.dtype(f"{kind}{DTYPES[op.result_types[0].element].itemsize}")


def _source(op: Operation, kernel: Specialization) -> str:
    """Triton widens an f16 to f32 first, and LLVM joins the two casts again."""
    widenings = read(kernel, "pointers").named("arith.extf")
    first = next((each for each in widenings if each.results == op.operands), op)
    return first.operand_types[0].element


def _fits(x: Array, dtype: DType) -> bool:
    limits = np.iinfo(dtype)
    return limits.min - 1 < float(x.min()) and float(x.max()) < limits.max + 1


def _vendors_differ(op: Operation, kernel: Specialization, x: Array) -> tuple[Array, str]:
    """Where they agree, as they do in saturating an int32, working code relies on it."""
    x, dtype = decode(x, op.operand_types[0].element), _integer_type(op)
    if _fits(x, dtype):
        return np.zeros(1, bool), ""
    source = _source(op, kernel)
    nvidia, amd = _on_nvidia(x, source, dtype), _on_amd(x, source, dtype)
    spills = (dtype == np.uint8) & (x >= 256)  # LLVM joins two results without cutting either.
    first = np.argmax(differs := (nvidia != amd) | spills)
    also = "; on NVIDIA it may spoil the next element too" * bool(spills.flat[first])
    return differs, (
        f"{x.flat[first]:g} is cast to {dtype}, which cannot hold it: that gives "
        f"{nvidia.flat[first]} on NVIDIA and {amd.flat[first]} on AMD{also}"
    )


@operation(
    "arith.fptosi", "arith.fptoui", undefined=_vendors_differ, undefined_kind="undefined_cast"
)
def _to_integer(op: Operation, kernel: Specialization) -> Run:
    source, dtype = _source(op, kernel), _integer_type(op)
    convert = CONVERSIONS[kernel.target.backend]

    def run(x: Array) -> Array:
        x = decode(x, op.operand_types[0].element)
        return as_bits(x.astype(dtype) if _fits(x, dtype) else convert(x, source, dtype))

    return run
