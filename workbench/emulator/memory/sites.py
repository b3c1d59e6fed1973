"""A site is an operation of the kernel that touches memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.emulator.ir import Location, Operation
from workbench.emulator.ir.values import DTYPES, Array
from workbench.emulator.native.regions import LOAD, STORE, UPDATE

Roots = frozenset[int] | None
"""The positions of the parameters that a pointer may come from. None if it may lead anywhere."""
_CTA = "2"


class Role(NamedTuple):
    """What an operation does to the memory that its first operand points to."""

    reads: bool = False
    writes: bool = False
    is_atomic: bool = False


@dataclass(eq=False)
class Site:
    index: int
    op: Operation
    role: Role
    roots: Roots
    acquires: bool = False
    releases: bool = False
    has_fences: bool = False
    """True for an atomic of a kernel whose fences may release and acquire in its place."""
    repeats: bool = False
    """True if a program may come here more than once."""
    copies: frozenset[Location] = frozenset()
    """For a store, the lines of the loads whose elements it stores as they were."""
    by_tma: str | None = None
    """On a target that has TMA, the tensor descriptor's operation that it came from."""
    patterns: dict[int, Array] = field(default_factory=dict)
    """Some of the address patterns that programs have had here, by fingerprint."""

    def __post_init__(self) -> None:
        pointers = self.op.operand_types[0]
        self.reads, self.writes = self.role.reads, self.role.writes
        self.tile, self.element = pointers.shape, str(pointers.pointee)
        self.size = pointers.size
        self.is_fence = not (self.reads or self.writes)
        self.is_volatile = self.op.flag("isVolatile")
        self.is_for_one_program = self.op.attributes.get("scope") == _CTA
        self.width = DTYPES.get(self.element, DTYPES["i8"]).itemsize
        # A volatile load is how one polls, so the race check counts it as an atomic.
        is_atomic = self.role.is_atomic or self.is_volatile
        self.kind = UPDATE if is_atomic else STORE if self.writes else LOAD

    @property
    def verb(self) -> str:
        return "loads" if not self.writes else "updates" if self.reads else "stores to"

    @property
    def deed(self) -> str:
        return "loaded" if not self.writes else "updated" if self.reads else "stored to"

    def may_reach(self, position: int | None) -> bool:
        return self.roots is None or position in self.roots
