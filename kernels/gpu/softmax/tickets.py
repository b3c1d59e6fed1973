"""How the programs of a split row agree, within one kernel.

Each program takes a ticket as it starts, which names its row and segment. It reduces that segment,
publishes the result, and waits for the results of the whole row, with its elements in registers.
Tickets go out in order, so only the programs of one row can be waiting for some that have not
started. A row has no more segments than the card has multiprocessors, so there is room for those.

The board starts as zeros: the next ticket, and then a word for each result. A word holds its
result's bits inverted, so zero means "not yet", and one relaxed atomic both waits and reads.
"""

import triton
import triton.language as tl

FIRST_WORD = tl.constexpr(32)  # The ticket has a cache line to itself.


@triton.jit
def take_ticket(board_ptr: tl.tensor, segments: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The program's row and segment."""
    ticket = tl.atomic_add(board_ptr, 1, sem="relaxed").to(tl.int32)
    return (ticket // segments).to(tl.int64), ticket % segments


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
