"""Which ways a launch's masks and branches have gone."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from workbench.emulator.executor.flow import BasicBlock
from workbench.emulator.executor.kernel import Kernel
from workbench.emulator.memory.traffic import Traffic

_MASK_OPERAND = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}


class Way(NamedTuple):
    """A mask was true or false for some element, or a condition for some program."""

    kernel: str
    file: str
    line: int
    what: Literal["mask", "branch", "access"]
    """The last is an access that has no mask."""
    value: bool | None
    """It is None if the line was not reached."""
    tile: tuple[int, ...]
    """The shape of the access. A branch has the sizes of all the kernel's accesses."""

    @property
    def other(self) -> "Way":
        return self._replace(value=not self.value)


def ways_of(
    name: str, kernel: Kernel, traffic: Traffic, visits: Counter[BasicBlock]
) -> Iterator[Way]:
    for site in kernel.sites.values():
        has_mask = len(site.op.operands) > _MASK_OPERAND.get(site.op.name, len(site.op.operands))
        seen = [True] * bool(traffic.elements[site]) + [False] * (site in traffic.masked)
        for value in seen or [None]:  # type: ignore[list-item]
            yield Way(name, *site.op.location, "mask" if has_mask else "access", value, site.tile)
    sizes = tuple(sorted({size for site in kernel.sites.values() for size in site.tile}))
    blocks = kernel.function.blocks
    entries = Counter(edge.target for block in blocks for edge in block.edges)
    for block in blocks:
        if block.condition is not None and block.location:
            # A block with one way in has been visited as often as that way was taken.
            yes, no = (edge.target for edge in block.edges)
            taken = visits[yes] if entries[yes] == 1 else visits[block] - visits[no]
            seen = [True] * (taken > 0) + [False] * (taken < visits[block])
            for value in seen or [None]:  # type: ignore[list-item]
                yield Way(name, *block.location, "branch", value, sizes)
