"""A kernel made ready to run, once for each specialization."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from workbench.emulator.checks import taint
from workbench.emulator.executor import ttir
from workbench.emulator.executor.dataflow import pointer_roots
from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.lowering import lower
from workbench.emulator.executor.sites import Site, find_sites, mark_descriptors
from workbench.emulator.executor.values import DTYPES
from workbench.emulator.findings import EmulationError
from workbench.triton_support.specialization import TRITON_FOLDER, Specialization

_BATCH_ELEMENTS = 1 << 17  # Of a batch's largest tile: enough to hide Python, and near the L2.
_BATCH_BYTES = 64 << 20  # Of all the values that a batch holds at once.
_COPY_ENGINES = ("sm_90", "sm_100", "sm_120")


@dataclass(eq=False)
class Kernel:
    function: Function
    parameter_types: list[ttir.Type]
    operations: list[ttir.Operation]
    """All of them, in the order of the text."""
    sites: dict[int, Site]
    """Its accesses to memory, by the `id` of their operation."""
    batch: int
    place: ttir.Place
    memo: dict[str, Any] = field(default_factory=dict)
    """For what the counts and checks work out once."""


_kernels: weakref.WeakKeyDictionary[Specialization, Kernel] = weakref.WeakKeyDictionary()


def prepared(source: Specialization) -> Kernel:
    if source not in _kernels:
        place = ttir.Place(*source.defined_at)
        if source.is_gluon:
            raise EmulationError(f"{place}: {source.name} is a Gluon kernel, which has no TTIR.")
        functions = ttir.parse(source.ttir, TRITON_FOLDER, place)
        region = ttir.entry(functions).regions[0]
        function = lower(region, functions)
        operations = [operation for each in functions.values() for operation in each.walk()]
        taint.instrument(function)
        sites = find_sites(operations, pointer_roots(function, operations))
        has_engine = source.target is not None and source.target.name in _COPY_ENGINES
        if has_engine and (text := source.ttir_with_descriptors()):
            before = ttir.parse(text, TRITON_FOLDER, place).values()
            mark_descriptors(sites.values(), [op for each in before for op in each.walk()])
        batch = _batch_size(function, operations)
        _kernels[source] = Kernel(function, region[0].types, operations, sites, batch, place)
    return _kernels[source]


def _batch_size(function: Function, operations: list[ttir.Operation]) -> int:
    types = {
        value: kind
        for op in operations
        for value, kind in zip(
            op.operands + op.results, op.operand_types + op.result_types, strict=True
        )
    }
    sizes = {
        value: kind.size * DTYPES.get(kind.element, DTYPES["i64"]).itemsize
        for value, kind in types.items()
    }
    peak = 1
    for block in function.blocks:
        held = sum(sizes.get(value, 0) for value in (*block.live, *block.parameters))
        for step in block.steps:
            held += sum(sizes.get(value, 0) for value in step.results)
            peak = max(peak, held)
            held -= sum(sizes.get(value, 0) for value in step.last_uses)
    largest = max((kind.size for kind in types.values()), default=1)
    return max(min(_BATCH_ELEMENTS // largest, _BATCH_BYTES // peak), 1)
