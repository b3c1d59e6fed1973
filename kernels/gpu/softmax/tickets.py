"""How the programs of a split row agree, within one kernel.

Each program takes a ticket as it starts, which names its row and segment. It reduces that segment,
publishes the result, and waits for the results of the whole row, with its elements in registers.
But first it takes any ticket of its row that is still free, and reduces that segment too. That is
rare on a whole card. It means that a program waits only for segments that others are working on,
so the kernel ends however few programs can run at once.

The board starts as zeros: the next ticket, and then a word for each result. A word holds its
result's bits inverted, so zero means "not yet", and one relaxed atomic both waits and reads.
"""

import triton
import triton.language as tl

FIRST_WORD = tl.constexpr(32)  # The ticket has a cache line to itself.


@triton.jit
def take_ticket(
    board_ptr: tl.tensor, n_rows: tl.tensor, segments: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The program's row and segment. The row is past the last if others took all the tickets."""
    ticket = tl.atomic_add(board_ptr, 1, sem="relaxed").to(tl.int32)
    if ticket >= n_rows * segments:  # It goes back, so that the board always ends the same.
        tl.atomic_add(board_ptr, -1, sem="relaxed")
    return (ticket // segments).to(tl.int64), ticket % segments


@triton.jit
def take_spare(board_ptr: tl.tensor, row: tl.tensor, segments: tl.tensor) -> tl.tensor:
    """Another segment of this row, or `segments` if all are taken."""
    first = (row * segments).to(board_ptr.dtype.element_ty)
    ticket, tried = tl.atomic_or(board_ptr, 0, sem="relaxed"), first
    while (ticket != tried) & (ticket < first + segments):
        tried = ticket
        ticket = tl.atomic_cas(board_ptr, tried, tried + 1, sem="relaxed")
    return tl.minimum(ticket - first, segments).to(tl.int32)


@triton.jit
def publish(board_ptr: tl.tensor, word: tl.tensor, result: tl.tensor) -> None:
    result = tl.where(result == result, result, float("nan"))  # Another NaN may be all ones.
    bits = result.to(board_ptr.dtype.element_ty, bitcast=True)
    tl.atomic_xchg(board_ptr + FIRST_WORD + word, ~bits, sem="relaxed")


@triton.jit
def wait_for(board_ptr: tl.tensor, words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The results in these words, and zero outside the mask."""
    found = tl.zeros(words.shape, board_ptr.dtype.element_ty)
    while tl.max((found == 0).to(tl.int32)) > 0:
        found = tl.atomic_or(board_ptr + FIRST_WORD + words, 0, mask, sem="relaxed")
        found = tl.where(mask, found, -1)
    return (~found).to(tl.float64 if found.dtype == tl.int64 else tl.float32, bitcast=True)
