"""Find what became of each loop of the source in the optimized code, and which form of it ran."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from workbench.codegen.numba_loops.llvm_text import (
    Block,
    Frame,
    Function,
    Loop,
    Module,
    Operation,
    Path,
    data_operations,
    is_within,
    lanes_of,
    loop_of,
    only_calls_scalar_math,
    users_frame,
    working,
)
from workbench.codegen.numba_loops.reasons import Cause
from workbench.codegen.numba_loops.vectorized import WIDEST_BITS

# LLVM's names for the tests that it puts before a vector loop.
_GUARDS: dict[Cause, str] = {
    "stride": r"ident\.check",
    "overlap": r"found\.conflict|diff\.check|conflict\.rdx",
    "indexing": r"mul\.overflow",
    "short loop": r"min\.\w*\.?iters\.check",
}
_MOST_GUARDS = 8


@dataclass(eq=False)
class Version:
    """One form of a source's loop: a loop of the code, or a block in which it lies unrolled."""

    function: Function
    entry: Block
    loop: Loop | None
    runs: dict[Operation, int] = field(default_factory=dict)
    """How often each instruction ran."""

    @cached_property
    def data(self) -> list[Operation]:
        return data_operations(self.runs) or [x for x in self.runs if x.opcode != "br"]

    @cached_property
    def lanes(self) -> int:
        """The elements that it works on at once."""
        return 1 if only_calls_scalar_math(self.data) else lanes_of(self.data)

    @property
    def bits(self) -> int:
        """A vector's width; for scalar code, that of the elements that it loads and stores."""
        if self.lanes > 1:
            widest = max(x.shape[1] for x in self.data if x.shape[0] > 1)
            return min(self.lanes * widest, WIDEST_BITS)
        elements = [x.shape[1] for x in self.data if x.is_access] or [x.shape[1] for x in self.data]
        return max(Counter(filter(None, elements)).most_common(1), default=(64,))[0]

    @property
    def work(self) -> int:
        """The operations that it did, on one element each."""
        return sum(self.runs[x] * x.shape[0] for x in self._working)

    @property
    def size(self) -> int:
        """The work of one pass."""
        return sum(each.shape[0] for each in self._working)

    @cached_property
    def _working(self) -> list[Operation]:
        return working(self.runs) or self.data

    @property
    def single_accesses(self) -> list[Operation]:
        """In vector code, the loads and stores that still move one element at a time."""
        accesses = [each for each in self.data if each.is_access and self.lanes > 1]
        singles = [x for x in accesses if x.shape[0] == 1 or re.search("gather|scatter", x.callee)]
        is_for_each_lane = len(singles) >= self.lanes or any(x.shape[0] > 1 for x in singles)
        return singles if is_for_each_lane else []  # One alone is a value for all the lanes.

    def guards(self) -> Iterator[tuple[Block, Block, list[Cause]]]:
        """Each block that may pass this code by, the block after it, and what it tests."""
        defined = {each.result: each for each in self.function.operations}
        inside = self.loop.blocks if self.loop else []
        block = self.entry
        for _ in range(_MOST_GUARDS):
            before = [x for x in self.function.predecessors[block.name] if x not in inside]
            if len(before) != 1:
                return
            branch = before[0].operations[-1]
            if branch.operands.startswith("i1 "):
                names = " ".join(islice(_conditions(branch.inputs[0], defined), 100))
                causes = [cause for cause, name in _GUARDS.items() if re.search(name, names)]
                if causes or "scevcheck" in before[0].name:
                    yield before[0], block, causes or ["indexing"]
            block = before[0]


@dataclass(eq=False)
class SourceLoop:
    path: Path
    versions: list[Version]
    inner: list["SourceLoop"] = field(default_factory=list)
    unrolled: list[Frame] = field(default_factory=list)
    """The user's loops within it of which no loop is left."""
    is_a_loop: bool = True

    @property
    def frame(self) -> Frame:
        frame = users_frame(self.path)
        assert frame is not None
        return frame

    @property
    def executed(self) -> int:
        return sum(n for x in self.versions for op, n in x.runs.items() if op.opcode != "phi")

    @property
    def flops(self) -> int:
        return sum(n * op.flops for version in self.versions for op, n in version.runs.items())

    @property
    def widest(self) -> Version:
        return max(self.versions, key=lambda each: (each.lanes, each.size))

    @property
    def main(self) -> Version:
        """The busiest form at the width that did most of the work; the widest if none ran."""
        work: Counter[int] = Counter()
        for version in self.versions:
            work[version.lanes] += version.work
        if not work.total():
            return self.widest
        lanes = max(work, key=lambda each: (work[each], each))
        return max((x for x in self.versions if x.lanes == lanes), key=lambda each: each.work)

    @property
    def vector_share(self) -> float:
        total = sum(version.work for version in self.versions)
        return sum(x.work for x in self.versions if x.lanes > 1) / total if total else 0.0

    def entries(self, counts: Mapping[Block, int]) -> int:
        """About how often it started. Unrolling the loop around it makes copies of its code."""
        main = self.main
        copies = [x for x in self.versions if x.loop and x.size == main.size]
        return (
            sum(
                counts[block]
                for copy in copies
                for block in copy.function.predecessors[copy.entry.name]
                if copy.loop and block not in copy.loop.blocks
            )
            or counts[main.entry]
        )

    def why_passed_by(self, counts: Mapping[Block, int]) -> Cause:
        """Which test most often sent the run past the vector code."""
        tests = [
            (counts[block] - counts[after], causes, version)
            for version in self.versions
            if version.lanes > 1
            for block, after, causes in version.guards()
        ]
        if not tests:
            return "other"
        misses, causes, version = max(tests, key=lambda test: test[0])
        if not misses:
            return "short loop" if self.vector_share else "other"
        is_short = sum(x.work for x in self.versions if x.lanes == 1) < misses * version.size
        return "short loop" if is_short and "short loop" in causes else causes[0]


def source_loops(module: Module, counts: Mapping[Block, int]) -> list[SourceLoop]:
    """The loops that the user wrote or called, in the order of their lines."""
    paths = {
        loop: (*module.callers[function.name], *loop_of(module.path(location)))
        for function in module.functions
        for loop in function.loops
        if (location := module.location_of(loop))
    }
    still_loops = set(paths.values())
    versions: dict[Path, dict[object, Version]] = defaultdict(dict)
    unrolled: dict[Path, dict[Frame, None]] = defaultdict(dict)
    for function in module.functions:
        # A C wrapper's copy of the code never runs, and Numba's runtime has no lines.
        if function.name.lstrip('"').startswith("cfunc.") or not function.has_lines:
            continue
        leaves = {block: x for x in function.loops if x.is_innermost for block in x.blocks}
        for block in function.blocks:
            leaf = leaves.get(block)
            for operation in block.operations:
                path = (*module.callers[function.name], *module.path(operation.location))
                around = [path[: i + 1] for i, frame in enumerate(path) if frame.is_loop]
                kept = [each for each in around if each in still_loops]
                written = [each for each in around if each[-1].is_users]
                if not (owner := paths[leaf] if leaf in paths else (kept or written or [()])[-1]):
                    continue
                unrolled[owner].update({x[-1]: None for x in written if is_within(x, owner)})
                if (key := leaf or block) not in versions[owner]:
                    versions[owner][key] = Version(function, leaf.header if leaf else block, leaf)
                versions[owner][key].runs[operation] = counts.get(block, 0)

    found = [
        SourceLoop(path, [*forms.values()], [], [*unrolled[path]], path in still_loops)
        for path, forms in versions.items()
        if users_frame(path)
    ]
    for loop in found:
        loop.inner = [other for other in found if is_within(other.path, loop.path)]
    return sorted(found, key=lambda loop: [frame.line for frame in loop.path if frame.is_users])


def _conditions(name: str, defined: Mapping[str, Operation]) -> Iterator[str]:
    """The name of a condition, and of those that it combines."""
    yield name
    if name in defined and defined[name].opcode in ("or", "and", "xor", "select", "freeze"):
        for each in defined[name].inputs:
            yield from _conditions(each, defined)
