"""Kernels that do nothing but move bytes or multiply and add, to find a GPU's limits."""

import torch
import triton
import triton.language as tl

TILE = 2048
_CHAIN = tl.constexpr(16)


@triton.jit
def _read(
    x_ptr: tl.tensor, out_ptr: tl.tensor, n_tiles: tl.tensor, steps: tl.tensor, TILE: tl.constexpr
) -> None:
    """Programs deal out the tiles in turn, and wrap around. Loads bypass L1."""
    total = tl.zeros((TILE,), tl.float32)
    for step in range(steps):
        tile = (step * tl.num_programs(0) + tl.program_id(0)) % n_tiles
        total += tl.load(x_ptr + tile * TILE + tl.arange(0, TILE), cache_modifier=".cg")
    tl.store(out_ptr + tl.program_id(0), tl.sum(total))


@triton.jit
def _multiply_add(x_ptr: tl.tensor, steps: tl.tensor, TILE: tl.constexpr) -> None:
    """A thread holds several elements, so as many independent chains hide the latency."""
    pointers = x_ptr + tl.program_id(0) * TILE + tl.arange(0, TILE)
    x = tl.load(pointers)
    for _ in range(steps):
        for _ in tl.static_range(_CHAIN):
            x = tl.fma(x, x, -1.0)  # It stays in [-1, 0].
    tl.store(pointers, x)


def read(x: torch.Tensor, sums: torch.Tensor, steps: int) -> int:
    """Have a program for each of `sums` add `steps` tiles of the f32 `x`. Returns bytes read."""
    _read[(len(sums),)](x, sums, len(x) // TILE, steps, TILE)
    return len(sums) * steps * TILE * x.itemsize


def multiply_add(x: torch.Tensor, steps: int) -> int:
    """Iterate x² − 1 on whole tiles of `x`, in place. Returns the operations done."""
    _multiply_add[(len(x) // TILE,)](x, steps, TILE)
    return int(2 * len(x) * steps * _CHAIN.value)
