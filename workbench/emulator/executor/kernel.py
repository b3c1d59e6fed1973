"""A kernel made ready to run, once for each specialization."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

from workbench.emulator.executor import tainting
from workbench.emulator.executor.dataflow import pointer_roots
from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.lowering import lower
from workbench.emulator.findings import EmulationError
from workbench.emulator.ir import Location, Module, Operation
from workbench.emulator.ir.stages import read
from workbench.emulator.memory.shadows import Plans
from workbench.emulator.memory.sites import Site
from workbench.emulator.native.regions import STORE, UPDATE
from workbench.emulator.operations import DEFINITIONS, expand_assembly, role_of
from workbench.emulator.operations.taint_rules import moved
from workbench.triton_support.specialization import Specialization

_CASTS = ("tt.bitcast", "arith.extf", "arith.truncf")
_BATCH_ELEMENTS = 1 << 19  # Of a batch's largest tile: enough to hide Python, and within the L3.
_WITH_ATOMICS = 1 << 17  # These decide the order of a kernel's atomics, and so its sums' last bits.
_BATCH_BYTES = 64 << 20  # Of all the values that a batch holds at once.
_ACQUIRE, _RELEASE, _BOTH = "2", "3", "4"


@dataclass(eq=False)
class Kernel:
    module: Module
    function: Function
    sites: dict[Operation, Site]
    batch: int
    """How many programs run in lockstep."""
    location: Location
    memo: dict[str, Any] = field(default_factory=dict)
    """The counts and checks keep here what they work out once."""

    @cached_property
    def plans(self) -> Plans:
        return Plans(list(self.sites.values()))

    @cached_property
    def order_matters(self) -> bool:
        """Whether the result could depend on the order of programs, or of a reduction."""
        used = {operand for op in self.module.operations for operand in op.operands}
        if any(x.kind == UPDATE and used.intersection(x.op.results) for x in self.sites.values()):
            return True
        known = [
            (op, DEFINITIONS[op.name]) for op in self.module.operations if op.name in DEFINITIONS
        ]
        return any(each.order_matters and each.order_matters(op) for op, each in known)


_kernels: weakref.WeakKeyDictionary[Specialization, Kernel] = weakref.WeakKeyDictionary()


def prepared(source: Specialization) -> Kernel:
    if (kernel := _kernels.get(source)) is None:
        location = Location(*source.defined_at)
        if reason := source.why_it_cannot_run:
            raise EmulationError(f"{location}: {source.name} {reason}.")
        module = expand_assembly(read(source, "pointers"), source)
        function = lower(module, source)
        tainting.instrument(function, source)
        sites = _find_sites(module, function)
        if source.target.has_tma and source.uses_descriptors:
            _mark_descriptors(sites, read(source, "ttir"))
        kernel = Kernel(module, function, sites, _batch_size(module, function), location)
        _kernels[source] = kernel
    return kernel


def _find_sites(module: Module, function: Function) -> dict[Operation, Site]:
    roots = pointer_roots(function, module.operations)
    accesses = [op for op in module.operations if any(role_of(op))]
    sites = [Site(i, op, role_of(op), roots(op.operands[0])) for i, op in enumerate(accesses)]
    loops = module.named("scf.for", "scf.while")
    loops += [each for each in module.functions.values() if each is not module.entry]
    repeated = {op for loop in loops for op in loop.walk()}
    makers = {result: op for op in module.operations for result in op.results}
    used = Counter(operand for op in module.operations for operand in op.operands)
    widths = {site.op: site.width for site in sites}
    for site in sites:
        site.repeats = site.op in repeated
        loads = _copied_loads(site.op.operands[1], makers, used) if site.kind == STORE else []
        site.copies = frozenset(op.location for op in loads if widths[op] == site.width)
    # An atomic orders programs only if some program looks at what is in its cell.
    atomics = [site for site in sites if site.kind == UPDATE]
    watched = [x for x in atomics if used.keys() & x.op.results or "poll" in x.op.name]
    for site in atomics:
        if not site.is_for_one_program and any(site.is_fence or _meet(site, x) for x in watched):
            site.has_fences = any(x.is_fence for x in atomics)
            order = site.op.attributes.get("sem", _ACQUIRE)
            site.acquires, site.releases = order in (_ACQUIRE, _BOTH), order in (_RELEASE, _BOTH)
    return {site.op: site for site in sites}


def _copied_loads(
    value: int, makers: dict[int, Operation], uses: Counter[int], is_chosen: bool = False
) -> list[Operation]:
    """The loads whose elements reach a value only by being moved, cast or chosen by a `where`.

    What is chosen must have no other use, since the other choice might be computed from it.
    """
    op = makers.get(value)
    if op is None or op.name not in DEFINITIONS or (is_chosen and uses[value] > 1):
        return []

    def of(operands: Sequence[int], is_chosen: bool) -> list[list[Operation]]:
        return [_copied_loads(each, makers, uses, is_chosen) for each in operands]

    if op.name == "tt.load":
        return [op, *chain(*of(op.operands[2:], is_chosen))]
    if op.name == "arith.select":
        return [*chain(*of(op.operands[1:], True))]
    is_moved = DEFINITIONS[op.name].taint is moved or op.name in _CASTS
    return [*chain(*parts)] if is_moved and all(parts := of(op.operands, is_chosen)) else []


def _meet(one: Site, other: Site) -> bool:
    """Two arguments of one type may be parts of one buffer."""
    return one.element == other.element or one.roots == other.roots


def _mark_descriptors(sites: dict[Operation, Site], before: Module) -> None:
    """`before` is the module as it was until its descriptors were turned into pointers."""
    marked = {
        op.inlined_at: op.name for op in before.operations if op.name.startswith("tt.descriptor_")
    }
    for site in sites.values():
        site.by_tma = marked.get(site.op.inlined_at)


def _batch_size(module: Module, function: Function) -> int:
    types = {
        value: kind
        for op in module.operations
        for value, kind in zip(
            op.operands + op.results, op.operand_types + op.result_types, strict=True
        )
    }
    sizes = {value: kind.bytes for value, kind in types.items()}
    peak = 1
    for block in function.blocks:
        held = sum(sizes.get(value, 0) for value in (*block.live, *block.parameters))
        for step in block.steps:
            held += sum(sizes.get(value, 0) for value in step.results)
            peak = max(peak, held)
            held -= sum(sizes.get(value, 0) for value in step.last_uses)
    largest = max((kind.size for kind in types.values()), default=1)
    has_atomics = any(role_of(op).is_atomic for op in module.operations)
    return max(
        min((_WITH_ATOMICS if has_atomics else _BATCH_ELEMENTS) // largest, _BATCH_BYTES // peak), 1
    )
