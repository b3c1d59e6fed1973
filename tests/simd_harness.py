"""Run a function of vectors on NumPy arrays, and choose the instruction sets to test."""

import numpy as np

from workbench.kernels.cpu.runtime import kernel
from workbench.kernels.cpu.simd import HOST_ISAS, Access, Pointer, inline, load, step_of, store

# One for each way to multiply at each width, since a kernel takes seconds to compile.
GEMM_ISAS = {(isa.byte_dot, isa.vector_bits): isa for isa in HOST_ISAS}.values()


@inline
def emit(function, a, b, out, index):
    result = function(load(a, index), load(b, index))
    result = result.astype(out.access.compute_dtype) if result.dtype == "bool" else result
    if not result.lanes:  # A scalar fills its step.
        result = load(out, index).like(result)
    store(out, index, result)


def elementwise(
    task: int, scratch: Pointer, a: Pointer, b: Pointer, out: Pointer, function: object
):
    emit(function, a, b, out, task * step_of(a))


def run(body, tasks, accesses, arguments, **constants):
    """`arguments` may hold NumPy arrays."""
    kernel(body, **accesses, **constants).bind(tasks=tasks, threads=1, **arguments)()


def apply(function, a, b=None, *, dtype=None, lanes=4, loads=2):
    """`function(a, b)`, a step at a time, as an array of `dtype`."""
    arrays = {"a": a, "b": a if b is None else b, "out": np.zeros(len(a), dtype or a.dtype)}
    accesses = {name: Access(each.dtype.name, lanes, loads) for name, each in arrays.items()}
    run(elementwise, len(a) // (lanes * loads), accesses, arrays, function=function)
    return arrays["out"]
