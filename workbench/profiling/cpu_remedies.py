"""What to change in a Numba loop that is scalar. A change that can be compiled is tried first."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from numba.core.errors import NumbaError

from workbench.codegen.numba_loops.llvm_text import Module
from workbench.codegen.numba_loops.reasons import Cause, Reason, scalar_math
from workbench.codegen.numba_loops.source_loops import SourceLoop, Version, source_loops
from workbench.codegen.numba_loops.twins import Edit, Twins, optimized_ir
from workbench.codegen.numba_loops.vectorized import WIDEST_BITS
from workbench.profiling.source_view import source_of


@dataclass(frozen=True, eq=False)
class _Change:
    text: str
    """An order, in which {} stands for the functions to edit."""
    edit: Edit
    for_causes: tuple[Cause, ...]
    explains: Reason | None = None
    """If this alone helps, it is a plainer reason than LLVM's."""


# From the change that risks the least to the one that risks the most.
_CHANGES = (
    _Change(
        "write `for i in range(len(x))` and x[i] in place of `for value in x`",
        Edit(indexed_loops=True),
        ("stride",),
        Reason("stride", "Numba iterates over an array by a stride that it reads at run time"),
    ),
    _Change(
        "pass contiguous arrays (np.ascontiguousarray), or declare them so, as in float32[::1]",
        Edit(contiguous_arrays=True),
        ("stride", "dependence"),
        Reason("stride", "its arrays are not contiguous, and their strides are not known"),
    ),
    _Change(
        "make the indices unsigned, as in x[np.uint64(i + k)], or slice first and count from 0",
        Edit(unsigned_indices=True),
        ("indexing", "cost model"),
        Reason("indexing", "an index may be negative, so Numba tests each one and wraps it round"),
    ),
    _Change(
        "give {} error_model='numpy', under which dividing by zero does not raise",
        Edit(options={"error_model": "numpy"}),
        ("early exit",),
        Reason("early exit", "a division may raise ZeroDivisionError, and so end the loop early"),
    ),
    _Change(
        "turn boundscheck off in {}",
        Edit(options={"boundscheck": False}),
        (),
        Reason("early exit", "a bounds check may raise IndexError, and so end the loop early"),
    ),
    _Change(
        "give {} fastmath={{'reassoc'}}, which allows another order of rounding",
        Edit(fastmath=frozenset({"reassoc"})),
        ("order of a sum",),
    ),
    _Change(
        "give {} fastmath=True, if the data has no NaN or inf",
        Edit(fastmath=frozenset({"fast"})),
        (),
    ),
)
BY_HAND: dict[Cause, str] = {
    "call": (
        "Move the call into a loop of its own, or write it out as arithmetic, such as a polynomial."
    ),
    "allocation": (
        "Allocate before the loop, and write the elements one by one: an array expression or a "
        "list makes a new array."
    ),
    "running maximum": (
        "Keep 64 partial results in an array, as in best[j] = max(best[j], x[i * 64 + j]), and "
        "reduce those at the end."
    ),
    "early exit": (
        "Let it run to the end and keep a flag or a count; to stop early, test that once a block "
        "of iterations."
    ),
    "unknown length": (
        "Work the count out first and use range, or make a loop over many elements the inner one."
    ),
    "indexing": (
        "If an index comes from the data, work the values out in one loop, and gather or scatter "
        "them in another. If an array is an attribute or a global, put it in a variable first."
    ),
    "dependence": (
        "Write to another array than the one that it reads, or keep a running value in a variable."
    ),
    "carried value": "Make a loop over independent rows or columns the innermost.",
    "order of a sum": "Keep several partial sums in an array, and add them up at the end.",
    "cost model": f"wb.vectorized(function, {WIDEST_BITS}) overrules it; time the two.",
    "stride": "Run the innermost loop along the contiguous axis, by swapping loops or axes.",
    "overlap": "Write to an array that overlaps none that it reads, or pass that one only once.",
    "short loop": (
        "Make a longer axis the innermost, or give the loop a constant length, so that LLVM "
        "unrolls it and vectorizes the loop around it. If these inputs are only small, profile "
        "real ones."
    ),
    "inner loop": "Move its own arithmetic into a loop of its own.",
    "other": "Split the loop, so that the rest of its work can be vectorized.",
}


class Remedies:
    """The trials for one overload of a function. Each set of changes is compiled once."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments
        self._loops_after = cache(self._compile)

    def for_loop(
        self, loop: SourceLoop, reason: Reason, functions: str, is_strided: bool
    ) -> tuple[Reason, str]:
        """The reason, which a trial may have made plainer, and what to change."""
        if reason.cause in ("short loop", "overlap", "inner loop", "call", "allocation"):
            return reason, BY_HAND[reason.cause]
        changes = self._fewest_changes(loop, reason.cause)
        if (after := self._after(changes, loop)) is None:
            remedy = BY_HAND[reason.cause]
            if re.search(r"\bin zip\(", source_of(loop.frame.file, loop.frame.line)):
                remedy = (
                    "Use range and indices in place of zip, whose iterators LLVM cannot follow."
                )
            elif is_strided and reason.cause != "stride":
                remedy = f"It also steps across an array's rows. {BY_HAND['stride']}"
            return reason, f"{remedy} No option of Numba's helped when it was tried."
        if len(changes) == 1 and (plainer := changes[0].explains):
            reason = plainer._replace(llvm=reason.llvm)
        orders = "; and ".join(change.text.format(functions) for change in changes)
        result = f"Compiled that way, it has {after.bits}-bit vectors"
        if math := scalar_math(after.data):
            result += f", though {math.text}"
        return reason, f"{orders[0].upper()}{orders[1:]}. {result}."

    def _fewest_changes(self, loop: SourceLoop, cause: Cause) -> tuple[_Change, ...]:
        """Those that vectorize the loop, if any do."""
        has_views = any(getattr(each, "layout", "") == "A" for each in self._arguments)
        changes = tuple(x for x in _CHANGES if has_views or not x.edit.contiguous_arrays)
        for change in changes:
            if cause in change.for_causes and self._after((change,), loop):
                return (change,)
        if self._after(changes, loop):
            for change in reversed(changes):
                fewer = tuple(each for each in changes if each is not change)
                if fewer and self._after(fewer, loop):
                    changes = fewer
        return changes

    def _after(self, changes: tuple[_Change, ...], loop: SourceLoop) -> Version | None:
        """The loop's vector form after the changes, unless that counts on a stride of one byte."""
        for other in self._loops_after(changes):
            if (other.frame, other.path[-1]) == (loop.frame, loop.path[-1]) and not other.inner:
                form = other.widest
                needs_stride = any("stride" in causes for *_, causes in form.guards())
                if form.lanes > 1 and not needs_stride and not form.single_accesses:
                    return form
        return None

    def _compile(self, changes: tuple[_Change, ...]) -> list[SourceLoop]:
        edits = [change.edit for change in changes]
        edit = Edit(
            frozenset().union(*(each.fastmath for each in edits)),
            {name: value for each in edits for name, value in each.options.items()},
            any(each.unsigned_indices for each in edits),
            any(each.contiguous_arrays for each in edits),
            any(each.indexed_loops for each in edits),
        )
        try:
            compiled = Twins(edit).compile(self._function, self._arguments)
        except NumbaError:  # A helper with stated signatures may refuse the new types.
            return []
        return source_loops(Module(optimized_ir(compiled)), {})
