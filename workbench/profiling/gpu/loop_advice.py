"""Advice on loops whose loads do not overlap their dots."""

import ast
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from workbench.emulator.counts.placement import final_accesses
from workbench.emulator.ir import Operation
from workbench.emulator.ir.graph import LOOPS, Graph
from workbench.emulator.ir.stages import read
from workbench.profiling.advice import Advice
from workbench.profiling.gpu.accesses import Access
from workbench.profiling.gpu.costs import DOTS, Costs
from workbench.triton_support.recompiling import Change

_LATENCY_CYCLES = 500  # Of global memory, roughly. It only ranks the advice.
_FEWEST_ITERATIONS = 4  # A shorter loop is all prologue.
_ASYNC_BITS = 32  # `cp.async` copies no less.


class Loop(NamedTuple):
    """A loop whose loads feed its dots."""

    op: Operation
    iterations: float
    """For each time that it is entered."""
    loads: list[Access]
    waiting: list[Access]
    """Those of them that are not pipelined."""


def loops_of(costs: Costs) -> list[Loop]:
    graph, feeding = costs.graph, defaultdict[Operation, list[Access]](list)
    for dot in graph.module.named(*DOTS):
        for loop in graph.loops_around(dot)[-1:] if costs.visits[dot] else ():
            own = [x for x in costs.feeding(dot) if graph.loops_around(x.op)[-1:] == [loop]]
            feeding[loop] += [x for x in own if x not in feeding[loop]]
    found = []
    for loop, loads in feeding.items():
        outer = graph.loops_around(loop)
        entries = costs.iterations(outer[-1]) if outer else costs.counted.programs
        if loads:
            waiting = _waiting(loads, costs.compiled.final)
            found.append(Loop(loop, costs.iterations(loop) / max(entries, 1), loads, waiting))
    return found


def stalls(costs: Costs, loops: list[Loop]) -> dict[Access, float]:
    """The cycles that loops wait, put down to the loads that are too narrow to pipeline."""
    found: dict[Access, float] = {}
    for loop in filter(_matters, loops):
        narrow = _too_narrow(costs, loop)
        found |= {access: _stall(costs, loop) / len(narrow) for access in narrow}
    return found


def on_loops(costs: Costs, loops: list[Loop]) -> Iterator[Advice]:
    for loop in filter(_matters, loops):
        if reason := _why(costs, loop):
            message = f"The loop is not pipelined, so each iteration waits for its loads. {reason}"
            yield costs.advice("not_pipelined", loop.op.location, message, _stall(costs, loop))


def _matters(loop: Loop) -> bool:
    waiting, total = (sum(x.bytes for x in loads) for loads in (loop.waiting, loop.loads))
    return loop.iterations >= _FEWEST_ITERATIONS and waiting > total / 4


def _stall(costs: Costs, loop: Loop) -> float:
    """Programs that share a multiprocessor wait at the same time."""
    together = min(costs.kernel.occupancy.programs, math.ceil(costs.counted.programs / costs.busy))
    return costs.iterations(loop.op) * _LATENCY_CYCLES / max(together, 1)


def _waiting(loads: list[Access], final: Graph) -> list[Access]:
    """A pipelined load is issued ahead of its loop too, or by warps of its own."""
    if final.module.named("ttg.warp_specialize"):
        return []
    copies = final_accesses(final)

    def depths(load: Access) -> set[int]:
        return {len(final.loops_around(op)) for op in copies.get((False, load.op.inlined_at), ())}

    return [load for load in loads if len(depths(load)) == 1]


def _too_narrow(costs: Costs, loop: Loop) -> list[Access]:
    return [x for x in loop.waiting if costs.target.is_nvidia and (x.bits or 128) < _ASYNC_BITS]


def _why(costs: Costs, loop: Loop) -> str | None:
    """Return None where more stages would not fit or not help, so that there is nothing to do."""
    op, kernel = loop.op, costs.kernel

    def tried(change: Change, how: str) -> str:
        changed = costs.changed(change)
        if not changed or _waiting(loop.waiting, Graph(read(changed, "ttgir"))) == loop.waiting:
            return ""
        shared = changed.compiled.metadata.shared
        return f" Compiled {how}, it is pipelined, in {shared:,} bytes of shared memory."

    if op.name == "scf.while":
        source = kernel.function and _as_for(kernel.function.src, _offset(costs, op))
        trial = tried(Change(source=source), "so") if source else ""
        return f"Triton pipelines no while loop. Write it as a for loop over range.{trial}"
    if narrow := _too_narrow(costs, loop):
        return (
            f"The load at line {narrow[0].op.location.line} moves {narrow[0].bits} bits at a time, "
            f"and an asynchronous copy needs {_ASYNC_BITS}. Widen it."
        )
    if inner := [x for x in op.walk() if x.name in LOOPS and x is not op]:
        return (
            f"Triton pipelines only innermost loops. Move the one at line {inner[0].location.line} "
            "out, or unroll it with tl.static_range."
        )
    if all(costs.graph.around[x.op][-1].name == "scf.if" for x in loop.waiting):
        return (
            f"The load at line {loop.waiting[0].op.location.line} is under an if. Load before the "
            "branch, with the condition in the mask."
        )
    if (own := int(op.attributes.get("tt.num_stages", 0))) == 1:
        return "Its tl.range has num_stages=1. Give it 2 or more."
    stages = kernel.options.num_stages
    for more in (
        () if own else (x for x in ((3, 2) if costs.target.is_nvidia else (2,)) if x > stages)
    ):
        if trial := tried(Change(options=(("num_stages", more),)), "so"):
            return f"It has num_stages={stages}. Pass num_stages={more}.{trial}"
    return None


def _offset(costs: Costs, op: Operation) -> int:
    """The line of the kernel's own text, from 1. It is 0 for an operation of a helper."""
    first = costs.graph.module.entry.location.line
    return 0 if op.callers else op.location.line - first + 1


def _as_for(source: str, line: int) -> str | None:
    """Rewrite `while k < end:`, if its last statement is `k += step` and none other sets those."""
    loops = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.While))
    match next((x for x in loops if x.lineno == line), None):
        case ast.While(
            ast.Compare(ast.Name(name), [ast.Lt()], [end]) as test,
            [*body, ast.AugAssign(ast.Name(counter), ast.Add(), step) as last],
        ) if name == counter and (test.end_lineno, last.end_lineno) == (line, last.lineno):
            names = [x for part in body for x in ast.walk(part) if isinstance(x, ast.Name)]
            read_ = {
                x.id for part in (test, step) for x in ast.walk(part) if isinstance(x, ast.Name)
            }
            if any(isinstance(x.ctx, ast.Store) and x.id in read_ for x in names):
                return None
            lines = source.splitlines()
            head = f"for {name} in range({name}, {ast.unparse(end)}, {ast.unparse(step)}):"
            lines[line - 1] = lines[line - 1].partition("while")[0] + head
            lines[last.lineno - 1] = " " * last.col_offset + "pass"
            return "\n".join([*lines, ""])
    return None
