"""The probes' kernels."""

from typing import Literal

from ..simd import (
    ByteDot,
    Pointer,
    Scalar,
    Vector,
    inline,
    load,
    multiply_add,
    opaque,
    stack,
    step_of,
    store,
)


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
def _combined(first: Pointer, second: Pointer, at: Scalar, inputs: int) -> Vector:
    return opaque(load(first, at)) if inputs == 1 else load(first, at) ^ load(second, at)


def move_tensors(
    task: int,
    scratch: Pointer,
    first: Pointer,
    second: Pointer,
    out: Pointer,
    inputs: Literal[1, 2],
    share: int,
    nbytes: int,
) -> None:
    for at in range(task * share, min((task + 1) * share, nbytes), step_of(out)):
        store(out, at, _combined(first, second, at, inputs))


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


def multiply_only(
    task: int, scratch: Pointer, memory: Pointer, dot: ByteDot, iterations: int
) -> None:
    sums = load(memory, 0)
    for _ in range(iterations):
        sums = multiply_each(sums, dot)
    store(memory, 0, sums)
