"""Explicit vectors for Numba code. All of the kernels' LLVM plumbing is in this package.

Two kinds of function make a kernel. `@compiled` ones are ordinary Numba code, with loops and
branches. `@inline` ones are plain Python that runs while compiling: each operation on a `Vector`
emits an instruction, so their loops unroll and their branches choose what to emit.
"""
