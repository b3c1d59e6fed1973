"""Find the barriers in a kernel's LLVM IR, by the place in the source that each came from."""

import re
from collections import defaultdict
from collections.abc import Callable

Place = tuple[tuple[int, int], ...]
"""A line and a column, and then those of each caller."""

_LOCATION = re.compile(
    r"^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)(?:, column: (\d+))?"
    r".*?(?:inlinedAt: !(\d+))?\)$",
    re.M,
)
_BARRIER = r"@llvm\.(?:nvvm\.barrier|amdgcn\.s\.barrier)"
_ACCESS = r"\.global\.|atomicrmw|cmpxchg|buffer\.atomic"
_EVENT = re.compile(rf"(?:({_BARRIER})|{_ACCESS}).*!dbg !(\d+)")


def places(llvm_ir: str) -> Callable[[str], Place]:
    """Map the number after an instruction's `!dbg` to its place."""
    locations = {number: rest for number, *rest in _LOCATION.findall(llvm_ir)}

    def place(number: str) -> Place:
        line, column, caller = locations[number]
        return (int(line), int(column or 0)), *(place(caller) if caller else ())

    return place


def barriers_and_accesses(llvm_ir: str) -> dict[Place, list[str]]:
    """For each place, a "barrier" or an "access" to global memory for each one, in their order."""
    events, place = defaultdict(list), places(llvm_ir)
    for barrier, number in _EVENT.findall(llvm_ir):
        events[place(number)].append("barrier" if barrier else "access")
    return dict(events)
