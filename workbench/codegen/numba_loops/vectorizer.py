"""Run LLVM's loop vectorizer on a function, and collect what it says of each loop.

The function is first optimized with its loops left alone, so that each has its final body. Each
loop then gets a name and, if one is asked for, a width, and the optimizer runs again.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path as FilePath
from typing import Any, NamedTuple

from llvmlite import binding as llvm
from numba.core import config
from numba.core.codegen import _parse_refprune_flags
from numba.core.compiler_lock import global_compiler_lock

from workbench.codegen.numba_loops import optimize
from workbench.codegen.numba_loops.llvm_text import (
    Loop,
    Module,
    Operation,
    Path,
    data_operations,
    is_within,
    loop_of,
    made_from,
)
from workbench.codegen.numba_loops.twins import unoptimized_module

CHOSEN = "workbench.lanes"
"""A loop's property: the lanes that were asked for. LLVM drops its own hint once it is used."""

_OPTIONS = (
    *(f"-pass-remarks{kind}=loop-vectorize" for kind in ("", "-missed", "-analysis")),
    "-hints-allow-reordering=false",  # Or a stated width would allow a sum in another order.
)
_LINE = re.compile(r"(?<=!DILocation\(line: )\d+")


class Remark(NamedTuple):
    text: str
    path: Path


@dataclass
class Attempt:
    """The vectorizer's work on one loop of the code."""

    path: Path
    loop: Loop
    """The loop as the vectorizer got it."""
    module: Module
    asked_lanes: int | None = None
    lanes: int = 1
    remarks: list[Remark] = field(default_factory=list)

    @cached_property
    def operations(self) -> list[Operation]:
        return self.loop.operations

    @property
    def is_strided(self) -> bool:
        """Whether an address has the counter times a number that is known only at run time."""
        products = [x for x in self.operations if x.opcode == "mul" and len(x.inputs) == 2]
        arithmetic = [x for x in self.operations if not x.is_access]
        return any(x.opcode == "getelementptr" for x in made_from(products, arithmetic))

    @property
    def element_bits(self) -> int:
        """The widest element, which decides how many fit in a vector."""
        return max((x.shape[1] for x in data_operations(self.operations)), default=64)


def vectorize(compiled: Any, bits: int | None = None) -> tuple[str, list[Attempt]]:
    """The optimized IR of a twin, and the loops that were still there to be vectorized."""
    module = Module(_with_loops_left_alone(compiled))
    lines = list(module.lines)
    attempts: dict[int, Attempt] = {}
    nodes = dict(module.metadata)

    def add(node: str) -> int:
        number = max(nodes, default=0) + 1
        nodes[number] = node.replace("!SELF", f"!{number}")
        return number

    for function, loop in ((x, loop) for x in module.functions for loop in x.loops):
        location = module.location_of(loop)
        # A function from `wb.vectorized` keeps its widths when another calls it.
        known = module.hints(loop)
        if location is None or "llvm.loop.isvectorized" in known or (bits and CHOSEN in known):
            continue
        path = (*module.callers[function.name], *loop_of(module.path(location)))
        attempt = Attempt(path, loop, module)
        name = add("distinct " + nodes[location].removeprefix("distinct "))
        attempts[name], hints = attempt, ""
        if bits is not None:
            attempt.asked_lanes = max(bits // attempt.element_bits, 1)
            for hint in ("llvm.loop.vectorize.width", CHOSEN):
                number = add(f'!{{!"{hint}", i32 {attempt.asked_lanes}}}')
                hints += f", !{number}"
        identity = add(f"distinct !{{!SELF, !{name}{hints}}}")
        for edge in loop.back_edges:
            bare = re.sub(r", !llvm\.loop !\d+", "", lines[edge.last_index])
            lines[edge.last_index] = f"{bare}, !llvm.loop !{identity}"

    # A remark gives only a line, so for this run each location's line is its node's number.
    real_lines = {str(n): found[0] for n, node in nodes.items() if (found := _LINE.search(node))}
    lines = [line for line in lines if not re.match(r"!\d", line)]
    lines += [f"!{number} = {_LINE.sub(str(number), node)}" for number, node in nodes.items()]
    text, said = _optimize("\n".join(lines), compiled.library.codegen, bits is None)

    pending: list[Remark] = []
    for line_number, message in re.findall(r"^remark: .*?:(\d+):\d+: (.*)", said, re.MULTILINE):
        if (attempt_now := attempts.get(int(line_number))) is None:
            path = module.path(int(line_number)) if line_number in real_lines else ()
            pending.append(Remark(message, path))
            continue
        attempt_now.remarks += [*pending, Remark(message, attempt_now.path)]
        pending = []
        if found := re.match(r"vectorized .*width: (\d+)", message):
            attempt_now.lanes = int(found[1])
    text = _LINE.sub(lambda line: real_lines.get(line[0], "0"), text)
    # The vectorizer also sees the copy of an outer loop that runs when its inner loop is empty.
    seen = [attempt for attempt in attempts.values() if attempt.remarks]
    return text, [x for x in seen if not any(is_within(other.path, x.path) for other in seen)]


def _with_loops_left_alone(compiled: Any) -> str:
    codegen = compiled.library.codegen
    with global_compiler_lock:
        module = unoptimized_module(compiled)
        inlining, builder = codegen._module_pass_manager(
            loop_vectorize=False, slp_vectorize=False, opt=0, cost="cheap"
        )
        inlining.run(module, builder)
        tuning = llvm.create_pipeline_tuning_options(speed_level=int(config.OPT))
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_interleaving = tuning.loop_unrolling = False
        builder = llvm.create_pass_builder(codegen._tm, tuning)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass(_parse_refprune_flags())
        passes.run(module, builder)
        return str(module)


def _optimize(text: str, codegen: Any, as_numba_would: bool) -> tuple[str, str]:
    options = [*_OPTIONS, *["-vector-library=SVML"] * bool(config.USING_SVML)]
    level = int(config.OPT)
    machine = {"cpu": codegen._get_host_cpu_name(), "features": codegen._tm_features, "opt": level}
    settings = options, machine, level, as_numba_would and bool(config.SLP_VECTORIZE)
    done = subprocess.run(
        [sys.executable, "-P", "-S", optimize.__file__, json.dumps(settings)],
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(FilePath(llvm.__file__).parents[2])},
        check=False,
    )
    said = done.stderr.decode(errors="replace")
    if done.returncode:
        raise RuntimeError(f"LLVM's optimizer ended with status {done.returncode}: {said[-500:]}")
    return done.stdout.decode(), said
