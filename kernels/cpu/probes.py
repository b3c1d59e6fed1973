"""Loops that do nothing but move bytes or multiply, to find the machine's limits."""

from .runtime.launch import kernel
from .simd import (
    BEST_ISA,
    Access,
    ByteDot,
    Pointer,
    Scalar,
    Vector,
    bits_of,
    inline,
    load,
    multiply_add,
    opaque,
    stack,
    step_of,
    store,
)

PATTERNS = ("read", "write", "in place", "copy", "streaming write", "streaming copy")
UNITS = ("f32", "f64", "int8")
_CHAINS = 12  # independent sums: more than latency times ports, and fewer than the registers
_LOADS_PER_STEP = 8


@inline
def touch(first: Pointer, second: Pointer, at: Scalar, filler: Vector, pattern: str) -> None:
    if pattern == "read":
        opaque(load(first, at))
    elif pattern == "in place":
        store(first, at, load(first, at) ^ filler)
    else:
        store(second, at, opaque(load(first, at)) if pattern.endswith("copy") else filler)


def move_bytes(
    task: int, scratch: Pointer, memory: Pointer, pattern: str, share: int, span: int, passes: int
) -> None:
    first = memory + task * share
    second = first + (share - span)
    filler = load(first, 0)
    for _ in range(passes):
        for at in range(0, span, step_of(memory)):
            touch(first, second, at, filler, pattern)


@inline
def multiply_each(sums: Vector, dot: ByteDot) -> Vector:
    chains = sums.split()
    if sums.kind == "f":
        return multiply_add(sums, 0.5, 1)
    factor = chains.pop()
    for index, chain in enumerate(chains):
        factor = opaque(factor)  # or equal products would be computed once
        chains[index] = dot.add(chain, factor, factor)
    return stack([*chains, factor])


def multiply_only(task: int, scratch: Pointer, memory: Pointer, dot: ByteDot, steps: int) -> None:
    sums = load(memory, 0)
    for _ in range(steps):
        sums = multiply_each(sums, dot)
    store(memory, 0, sums)


def run_memory_probe(pattern: str, address: int, share: int, passes: int, threads: int) -> int:
    """Each thread passes over its own `share` bytes, a multiple of 4096. Returns bytes moved."""
    stream = pattern.startswith("streaming")
    access = Access("uint8", BEST_ISA.vector_bits // 8, _LOADS_PER_STEP, stream=stream)
    span = share // 2 if pattern.endswith("copy") else share
    chosen = kernel(move_bytes, access, pattern, int, int, int)
    chosen.bind(threads, threads, 0, share, span, passes)(address)
    return threads * passes * share * (2 if pattern == "in place" else 1)


def run_arithmetic_probe(unit: str, address: int, steps: int, threads: int) -> int:
    """`address` holds 4096 bytes of zeros. Returns the operations done."""
    dtype = {"f32": "float32", "f64": "float64", "int8": "int32"}[unit]
    lanes = BEST_ISA.vector_bits // bits_of(dtype)
    chosen = kernel(multiply_only, Access(dtype, lanes, _CHAINS), ByteDot(BEST_ISA), int)
    chosen.bind(threads, threads, 0, steps)(address)
    products = 4 * lanes * (_CHAINS - 1) if unit == "int8" else lanes * _CHAINS
    return 2 * products * steps * threads
