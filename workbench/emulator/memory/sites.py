"""A site is an operation of the kernel that touches memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import DTYPES, Array
from workbench.emulator.native.regions import LOAD, STORE, UPDATE

Roots = frozenset[int] | None
"""The positions of the parameters that a pointer may come from. None if it may lead anywhere."""


class Role(NamedTuple):
    """What an operation does to the memory that its first operand points to."""

    reads: bool = False
    writes: bool = False
    is_atomic: bool = False


@dataclass(eq=False)
class Site:
    op: Operation
    role: Role
    roots: Roots
    acquires: bool = False
    releases: bool = False
    by_tma: bool = False
    """True if it was a tensor descriptor's access, on a target that has TMA."""
    patterns: dict[int, Array] = field(default_factory=dict)
    """Some of the address patterns that programs have had here, by fingerprint."""

    def __post_init__(self) -> None:
        pointers = self.op.operand_types[0]
        self.reads, self.writes = self.role.reads, self.role.writes
        self.tile, self.element = pointers.shape, str(pointers.pointee)
        self.width = DTYPES.get(self.element, DTYPES["i8"]).itemsize
        # A volatile load is how one polls, so the race check counts it as an atomic.
        is_atomic = self.role.is_atomic or self.op.flag("isVolatile")
        self.kind = UPDATE if is_atomic else STORE if self.writes else LOAD

    def may_reach(self, position: int | None) -> bool:
        return self.roots is None or position in self.roots
