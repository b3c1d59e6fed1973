"""How the programs of a split row agree, within one kernel.

Each program takes a ticket as it starts. Ticket t reduces segment t and publishes the result. Then
it writes segment t - lag, for which it needs the results of that segment's whole row. The lag is
at least a row, so those all belong to earlier tickets: programs that have started, and that wait
for nothing before they publish. And it is short enough for L2 to still hold the segment.

`counters` starts as zeros: the next ticket, and then each row's count of published segments.
"""

import triton
import triton.language as tl


@triton.jit
def take_ticket(counters_ptr: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counters_ptr, 1, sem="relaxed")


@triton.jit
def publish(counters_ptr: tl.tensor, row: tl.tensor) -> None:
    tl.debug_barrier()  # One thread releases what any may have stored.
    tl.atomic_add(counters_ptr + 1 + row, 1, sem="release")


@triton.jit
def wait_for_row(counters_ptr: tl.tensor, row: tl.tensor, segments: tl.tensor) -> None:
    while tl.atomic_add(counters_ptr + 1 + row, 0, sem="acquire") < segments:
        pass
