"""An MXFP4 GEMM: [M, K] × [N, K] → [M, N], added in f32.

Operands are contiguous: two E2M1 codes a byte, and one E8M0 byte for each 32 along K.
"""

import torch
import triton
import triton.language as tl

BLOCK = 32
_BLOCK_BYTES = tl.constexpr(BLOCK // 2)
_TILE = 128  # With fewer rows, sm_100 silently falls back to f16.
_THREADS = 256
_TILE_ROWS_SHARING_L2 = tl.constexpr(8)


@triton.jit
def _load_operand(
    data_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    rows_left: tl.tensor,
    n_blocks: tl.tensor,
    first_block: tl.tensor,
    TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """BLOCKS blocks of TILE rows. Past an edge there are zeros, at a scale of 1."""
    rows = tl.arange(0, TILE)[:, None]
    blocks = first_block + tl.arange(0, BLOCKS)[None, :]
    pairs = first_block * _BLOCK_BYTES + tl.arange(0, BLOCKS * _BLOCK_BYTES)[None, :]
    n_pairs = n_blocks * _BLOCK_BYTES
    inside = rows < rows_left
    data = tl.load(data_ptr + rows * n_pairs + pairs, inside & (pairs < n_pairs), 0)
    scales = tl.load(scale_ptr + rows * n_blocks + blocks, inside & (blocks < n_blocks), 127)
    return data, scales


@triton.jit
def _decode(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """A quarter of the low nibbles of `codes` times their scales, as bf16.

    6 × 2^127 is past bf16's range. A quarter of it is not, nor is that of 0.5 × 2^-127 below it.
    That is subnormal, though, so gfx90a's matrix units lose elements whose scale byte is under 4.
    """
    codes = codes.to(tl.uint16).reshape(scales.shape[0], scales.shape[1], _BLOCK_BYTES)
    # At the bottom of bf16's exponent, a code reads as its value times 2^-126; 0.5 is subnormal.
    tiny = (((codes & 7) << 6) | ((codes & 8) << 12)).to(tl.bfloat16, bitcast=True)
    # The top bit of the mantissa makes 2^-127 of byte 0, and NaN of byte 255.
    scales = scales.to(tl.uint16)
    bits = tl.where((scales == 0) | (scales == 255), (scales << 7) | 64, scales << 7)
    values = tiny * 2.0**124 * bits.to(tl.bfloat16, bitcast=True)[:, :, None]
    return values.reshape(scales.shape[0], scales.shape[1] * _BLOCK_BYTES)


@triton.jit(do_not_specialize=["m"])
def mxfp4_gemm(
    a_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    n_blocks: tl.tensor,
    TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    down, across = tl.cdiv(m, TILE), tl.cdiv(n, TILE)
    program = tl.program_id(0)
    i, j = tl.swizzle2d(program // across, program % across, down, across, _TILE_ROWS_SHARING_L2)
    rows_left, cols_left = m - i * TILE, n - j * TILE
    row, col = i.to(tl.int64) * TILE, j.to(tl.int64) * TILE
    out_ptr += row * n + col
    a_ptr += row * n_blocks * _BLOCK_BYTES
    b_ptr += col * n_blocks * _BLOCK_BYTES
    a_scale_ptr += row * n_blocks
    b_scale_ptr += col * n_blocks

    total = tl.zeros((TILE, TILE), tl.float32)
    for block in range(0, n_blocks, BLOCKS):
        a, a_scales = _load_operand(a_ptr, a_scale_ptr, rows_left, n_blocks, block, TILE, BLOCKS)
        b, b_scales = _load_operand(b_ptr, b_scale_ptr, cols_left, n_blocks, block, TILE, BLOCKS)
        if NATIVE:
            total = tl.dot_scaled(a, a_scales, "e2m1", b.trans(), b_scales, "e2m1", total)
        else:
            # A sum takes any order: all even k and then all odd k, so nothing is interleaved.
            total = tl.dot(_decode(a, a_scales), _decode(b, b_scales).trans(), total)
            total = tl.dot(_decode(a >> 4, a_scales), _decode(b >> 4, b_scales).trans(), total)
    if not NATIVE:
        total *= 16  # Each side was decoded to a quarter.

    rows, cols = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    tl.store(out_ptr + (rows * n + cols), total, (rows < rows_left) & (cols < cols_left))


def launch(operands: list[torch.Tensor], out: torch.Tensor, native: bool, warp_size: int) -> None:
    """`operands` are A's data and scales, then B's."""
    m, n = out.shape
    programs = triton.cdiv(m, _TILE) * triton.cdiv(n, _TILE)
    n_blocks, blocks_a_step = operands[1].shape[1], 8 if native else 2
    mxfp4_gemm[(programs,)](
        *operands,
        out,
        m,
        n,
        n_blocks,
        _TILE,
        blocks_a_step,
        native,
        num_warps=_THREADS // warp_size,
    )
