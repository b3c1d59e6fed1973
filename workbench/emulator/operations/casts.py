"""Conversions between types, and pointer arithmetic."""

from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, encode
from workbench.emulator.ir.values import DTYPES, NARROW, Array, as_signed, as_unsigned
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.triton_support.specialization import Specialization

_TOWARD_ZERO = "0"


def saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    """A float as an integer, as a GPU converts it: toward zero, held to the range, 0 for NaN."""
    limits = np.iinfo(dtype)
    inside = np.where((x >= limits.min) & (x < float(limits.max + 1)), x, 0).astype(dtype)
    inside[x < limits.min] = limits.min
    inside[x >= float(limits.max + 1)] = limits.max
    return inside


@operation("arith.extui")
@operation("arith.extsi", keeps_overflow=True)
@operation("arith.trunci", keeps_overflow=True, exact=lambda x: x)
def _resize(op: Operation, _kernel: Specialization) -> Run:
    view = as_unsigned if op.name == "arith.extui" else as_signed
    if (element := op.result_types[0].element) == "i1":
        return lambda x: x & 1 != 0
    return lambda x: view(x).astype(DTYPES[element])


@operation("arith.extf", "arith.truncf", "tt.fp_to_fp")
def _round(op: Operation, _kernel: Specialization) -> Run:
    source, element = op.operand_types[0].element, op.result_types[0].element
    toward_zero = op.attributes.get("rounding") == _TOWARD_ZERO
    return lambda x: encode(decode(x, source), element, toward_zero)


@operation("arith.sitofp", "arith.uitofp")
def _to_float(op: Operation, _kernel: Specialization) -> Run:
    view = as_unsigned if op.name == "arith.uitofp" else as_signed
    element = op.result_types[0].element
    exact = np.float32 if DTYPES[op.operand_types[0].element].itemsize < 4 else np.float64
    through = exact if element in NARROW else DTYPES[element]
    return lambda x: encode(view(x).astype(through), element)


@operation("arith.fptosi", "arith.fptoui")
def _to_integer(op: Operation, _kernel: Specialization) -> Run:
    source, dtype = op.operand_types[0].element, DTYPES[op.result_types[0].element]
    through = np.dtype(f"{'u' if op.name == 'arith.fptoui' else 'i'}{max(dtype.itemsize, 2)}")
    # A GPU has no conversion to 8 bits, and cuts down a wider one.
    return lambda x: saturated(decode(x, source), through).astype(dtype)


@operation("arith.bitcast")
@operation("tt.bitcast", keeps_overflow=True)
def _bitcast(op: Operation, _kernel: Specialization) -> Run:
    dtype = DTYPES[op.result_types[0].element]
    return lambda x: x.view(dtype)


@operation("tt.addptr", keeps_overflow=True, makes_address=True)
def _add_to_pointer(op: Operation, _kernel: Specialization) -> Run:
    if (pointee := op.result_types[0].pointee) not in DTYPES:
        raise UnsupportedError(f"arithmetic on pointers to {pointee}")
    width = np.int64(DTYPES[pointee].itemsize)
    return lambda pointers, offsets: pointers + as_signed(offsets) * width


@operation("tt.ptr_to_int", effect=True)
def _to_address(_op: Operation, _kernel: Specialization) -> Run:
    def run(batch: Batch, pointers: Array) -> Array:
        return batch.launch.memory.addresses(pointers)

    return run


@operation("tt.int_to_ptr", effect=True, keeps_overflow=True, makes_address=True)
def _to_pointer(_op: Operation, _kernel: Specialization) -> Run:
    def run(batch: Batch, addresses: Array) -> Array:
        return batch.launch.memory.pointers(addresses)

    return run
