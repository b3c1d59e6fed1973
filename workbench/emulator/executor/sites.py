"""The places at which a kernel touches memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from workbench.emulator.executor.dataflow import Roots
from workbench.emulator.executor.ttir import Operation, Place
from workbench.emulator.executor.values import DTYPES, Array
from workbench.kernels.cpu.emulation.regions import LOAD, STORE, UPDATE

_ROLES = {"tt.load": LOAD, "tt.store": STORE}
_ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_load", "tt.atomic_store", "tt.atomic_poll")
_ACQUIRE, _RELEASE, _BOTH = "2", "3", "4"
_ONE_PROGRAM = "2"  # The scope "cta".


@dataclass(eq=False)
class Site:
    op: Operation
    roots: Roots
    role: int
    """As the race check sees it. A volatile load, which is how one polls, counts as an atomic."""
    acquires: bool = False
    releases: bool = False
    by_copy_engine: bool = False
    """It was a tensor descriptor's, on a target that has the hardware for those."""
    patterns: dict[int, Array] = field(default_factory=dict)
    """Some of the address patterns that programs have had here, by fingerprint."""

    @property
    def element(self) -> str:
        return str(self.op.operand_types[0].pointee)

    @property
    def width(self) -> int:
        return DTYPES.get(self.element, DTYPES["i8"]).itemsize

    @property
    def tile(self) -> tuple[int, ...]:
        return self.op.operand_types[0].shape

    @property
    def reads(self) -> bool:
        return not self.op.name.endswith("store")

    @property
    def writes(self) -> bool:
        return not self.op.name.endswith(("load", "poll"))


def find_sites(operations: list[Operation], roots: Callable[[int], Roots]) -> dict[int, Site]:
    used = {operand for op in operations for operand in op.operands}
    sites = [
        Site(
            op,
            roots(op.operands[0]),
            UPDATE if op.flag("isVolatile") else _ROLES.get(op.name, UPDATE),
        )
        for op in operations
        if op.name in _ROLES or op.name in _ATOMICS
    ]
    # An atomic orders programs only if some program looks at what is in its cell.
    atomics = [site for site in sites if site.role == UPDATE]
    watched = [x for x in atomics if used.intersection(x.op.results) or "poll" in x.op.name]
    for site in atomics:
        if site.op.attributes.get("scope") != _ONE_PROGRAM and any(_meet(site, x) for x in watched):
            order = site.op.attributes.get("sem", _ACQUIRE)
            site.acquires, site.releases = order in (_ACQUIRE, _BOTH), order in (_RELEASE, _BOTH)
    return {id(site.op): site for site in sites}


def mark_descriptors(sites: Iterable[Site], before: list[Operation]) -> None:
    """`before` are the operations from before descriptors were turned into pointers."""

    def accesses(prefixes: tuple[str, ...]) -> set[tuple[Place, bool]]:
        chosen = [op for op in before if op.name.startswith(prefixes)]
        return {(op.place, op.name.endswith(("load", "gather"))) for op in chosen}

    marked = accesses(("tt.descriptor_",)) - accesses((*_ROLES, *_ATOMICS))
    for site in sites:
        site.by_copy_engine = (site.op.place, not site.writes) in marked


def _meet(one: Site, other: Site) -> bool:
    """Two arguments of one type may be parts of one buffer."""
    return one.element == other.element or one.roots == other.roots
