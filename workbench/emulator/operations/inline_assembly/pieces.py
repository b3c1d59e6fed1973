"""The operations that inline assembly is rewritten as, besides Triton's own.

Assembly mixes the bits of a pack's elements and takes them apart again, so no rule for an
instruction could say which result a tainted element spoils. The assembly is run again instead,
with other values in the tainted elements. The results that change are tainted.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits
from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array, as_bits, spread
from workbench.emulator.memory.access import Access
from workbench.emulator.memory.races import RaceCheck
from workbench.emulator.memory.sites import Role
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.emulator.operations.taint_rules import Function, Taints, Values, moved, or_clean
from workbench.triton_support.specialization import Specialization

# In every float format these bytes make 0, NaN, a large number of each sign and a modest one.
_PROBES = [byte * 0x0101010101010101 for byte in (0x00, 0xFF, 0x7B, 0xFB, 0x3D)] + [1]


@dataclass(eq=False)
class Piece(Operation):
    function: Function = field(kw_only=True)
    flops: Mapping[str, int] = field(default_factory=dict)
    find_undefined: Callable[..., tuple[Array, str]] | None = None


@operation("tt.elementwise_inline_asm")
def _refusal(op: Operation, _kernel: Specialization) -> Run:
    """Only what could not be rewritten is left."""
    raise UnsupportedError(op.attributes["lacking"])


@operation("asm.move", taint=moved)
@operation("asm.elementwise")
@operation("asm.checked", undefined=lambda op, _kernel, *operands: op.find_undefined(*operands))
@operation("asm.control", taint=None)
@operation("asm.effect", taint=None, effect=True)
def _piece(op: Piece, _kernel: Specialization) -> Run:
    return op.function


@operation("asm.fence", taint=None, effect=True, role=Role(is_atomic=True))
def _fence(op: Operation, _kernel: Specialization) -> Run:
    """It counts as an atomic that touches no element."""

    def run(batch: Batch, nowhere: Array) -> None:
        access = Access(op, batch, nowhere, None)
        if access.site.acquires or access.site.releases:
            RaceCheck(access).order(np.zeros_like(access.footprint.pointers), False)

    return run


def _as_rows(op: Operation, values: Values, runs: tuple[int, ...]) -> list[Array]:
    widths = [kind.shape[-1] for kind in op.operand_types]
    return [spread(x, (*runs, k)).reshape(-1, k) for x, k in zip(values, widths, strict=True)]


def _runs(op: Operation, values: Values) -> tuple[int, ...]:
    least = (1,) * len(op.result_types[0].shape)
    return np.broadcast_shapes(least, *(x.shape[:-1] for x in values))


def _results(op: Piece, rows: Sequence[Array], count: int) -> list[Array]:
    return [spread(x, (count, x.shape[1])) for x in op.function(*rows)]


def _probed(op: Any, _function: Function, values: Values, taints: Taints) -> Any:
    marks = list(map(or_clean, taints, values))
    runs = _runs(op, [*values, *marks])
    rows, marks = _as_rows(op, values, runs), _as_rows(op, marks, runs)
    found = [np.zeros((len(rows[0]), kind.shape[-1]), np.int16) for kind in op.result_types]
    causes = np.unique(np.concatenate([each[each > 0] for each in taints if each is not None]))
    for cause in causes[::-1]:  # The worse ones vary too, since two may matter only together.
        pending = np.flatnonzero(np.any([(each == cause).any(1) for each in marks], 0))
        usual = _results(op, [x[pending] for x in rows], len(pending))
        for turn in range(len(_PROBES)):
            varied = [
                _varied(x[pending], mark[pending] >= cause, turn + position)
                for position, (x, mark) in enumerate(zip(rows, marks, strict=True))
            ]
            other = _results(op, varied, len(pending))
            for taint, x, y in zip(found, usual, other, strict=True):
                taint[pending] = np.maximum(taint[pending], (as_bits(x) != as_bits(y)) * cause)
            is_open = np.any([(taint[pending] == 0).any(1) for taint in found], 0)
            pending, usual = pending[is_open], [x[is_open] for x in usual]
            if not len(pending):
                break
    return tuple(taint.reshape(*runs, -1) for taint in found)


def _varied(rows: Array, chosen: Array, turn: int) -> Array:
    """Neighbours get different probes, so that their difference changes too."""
    probes = np.array(_PROBES, np.uint64).take(turn + np.arange(rows.shape[1]), mode="wrap")
    probes = (
        probes & 1 != 0 if rows.dtype == bool else probes.astype(bits.unsigned(8 * rows.itemsize))
    )
    return np.where(chosen, probes.view(rows.dtype), rows)


@operation("asm.compute", taint=_probed, flops=lambda op, _kernel: op.flops)
def _compute(op: Piece, _kernel: Specialization) -> Run:
    """Its function takes and gives arrays that have a row for each run of the assembly."""

    def run(*values: Array) -> Any:
        runs = _runs(op, values)
        results = _results(op, _as_rows(op, values, runs), int(np.prod(runs)))
        shaped = [x.reshape(*runs, -1) for x in results]
        return shaped[0] if len(shaped) == 1 else shaped

    return run
