"""Casts between integers, of bits and of pointers, and pointer arithmetic."""

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import DTYPES, Array, as_signed, as_unsigned
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations import separably
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.triton_support.specialization import Specialization


@operation("arith.extui")
@operation("arith.extsi", keeps_overflow=True, separable=separably.extend)
@operation("arith.trunci", keeps_overflow=True, exact=lambda x: x)
def _resize(op: Operation, _kernel: Specialization) -> Run:
    view = as_unsigned if op.name == "arith.extui" else as_signed
    if (element := op.result_types[0].element) == "i1":
        return lambda x: x & 1 != 0
    return lambda x: view(x).astype(DTYPES[element])


@operation("arith.bitcast")
@operation("tt.bitcast", keeps_overflow=True)
def _bitcast(op: Operation, _kernel: Specialization) -> Run:
    dtype = DTYPES[op.result_types[0].element]
    return lambda x: x.view(dtype)


@operation("tt.addptr", keeps_overflow=True, makes_address=True, separable=separably.add_to_pointer)
def _add_to_pointer(op: Operation, _kernel: Specialization) -> Run:
    if (pointee := op.result_types[0].pointee) not in DTYPES:
        raise UnsupportedError(f"arithmetic on pointers to {pointee}")
    width = np.array(DTYPES[pointee].itemsize, np.int64)  # NumPy is quicker with it than a scalar.
    return lambda pointers, offsets: pointers + as_signed(offsets).astype(np.int64) * width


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
