"""The profile of a call's Numba functions: each loop's vector width, or why it is scalar."""

import copy
import dis
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from workbench.codegen import NoLaunchError
from workbench.codegen.bounds import is_checkable, run_checked
from workbench.codegen.cpu_code import numba_calls_through, read_our_kernel, run_numba, signature_of
from workbench.codegen.numba_loops.counting import Counted, Counts
from workbench.codegen.numba_loops.llvm_text import (
    Frame,
    is_within,
    numbas_function,
    users_frame,
    working,
)
from workbench.codegen.numba_loops.reasons import Cause, Reason, allocates, reason_for, scalar_math
from workbench.codegen.numba_loops.source_loops import SourceLoop, source_loops
from workbench.codegen.numba_loops.twins import why_not_rewritable
from workbench.codegen.numba_loops.vectorized import WIDEST_BITS
from workbench.codegen.numba_loops.vectorizer import CHOSEN, Attempt, vectorize
from workbench.emulator import emulating_cpu_launches
from workbench.kernels.cpu.runtime import record_launches
from workbench.observation import observe
from workbench.profiling.advice import Advice
from workbench.profiling.cpu_remedies import BY_HAND, Remedies
from workbench.profiling.result import Profile
from workbench.profiling.source_view import Listing, Remark, source_of

_LEAST_SHARE = 0.05
"""A loop with less of its function's instructions gets no advice."""

_FEWEST_ITERATIONS = 8
_PASSED_BY: dict[Cause, str] = {
    "stride": "is only for a stride of 1, which the loop does not have",
    "overlap": "is for arrays that do not overlap, and these do",
    "short loop": "needs more iterations at a time than the loop has",
    "indexing": "is behind a test of the indices, which failed",
    "other": "is on a path that these inputs do not take",
}


def profile_on_cpu(call: Callable[[], object], name: str) -> Profile:
    counted: dict[Any, Counted] = {}
    calls: Counter[tuple[Any, tuple[Any, ...]]] = Counter()
    notes: dict[str, None] = {}

    def run_counted(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_checkable(function) and not _check_bounds(function, args, kwargs):
            notes[f"{function.__name__} ran unchecked, since its arguments cannot be copied."] = (
                None
            )
        if obstacle := why_not_rewritable(function):
            notes[f"{function.__name__} {obstacle}, and is left out."] = None
            return run_numba(function, *args, **kwargs)
        if function not in counted:
            counted[function] = Counted(function)
        result = run_numba(counted[function], *args, **kwargs)
        calls[function, signature_of(counted[function], args, kwargs)] += 1
        return result

    with (
        observe(),
        emulating_cpu_launches(),
        record_launches() as ours,
        numba_calls_through(run_counted),
    ):
        call()
    if not (calls or ours or notes):
        raise NoLaunchError(
            f"function = {name} called no Numba function; for Triton kernels, pass a GPU target "
            "such as 'sm_90'."
        )

    functions = [
        _Function(function, counted[function].counts[types], count)
        for (function, types), count in calls.items()
    ]
    rows = [row for function in functions for row in function.rows()]
    listings = [function.listing() for function in functions]
    for code in map(read_our_kernel, dict.fromkeys(ours)):
        rows.append({"kernel": code.name, "op": "kernel", "vector_bits": code.vector_bits})
        summary = f"It is written in vectors, and computes with {code.vector_bits} bits at a time."
        listings.append(Listing(code.name, [summary], []))
    advice = [each for function in functions for each in function.advice]
    return Profile("cpu", rows, advice, listings, notes=list(notes))


def _check_bounds(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Checks would change the loops that are counted, so they get a run of their own, on copies."""
    try:
        args, kwargs = copy.deepcopy((args, kwargs))
    except (TypeError, ValueError):  # A typed list, or a pointer of ctypes.
        return False
    run_checked(function, args, kwargs)
    return True


class _Function:
    """One overload of a function that Python called, with all that it calls."""

    def __init__(self, function: Any, counts: Counts, calls: int) -> None:
        self._function, self._counts, self._calls = function, counts, calls
        self._name: str = function.__name__
        self._arguments = tuple(counts.compiled.signature.args)
        self._runs = counts.by_block()
        self._executed = sum(
            runs * sum(each.opcode != "phi" for each in block.operations)
            for block, runs in self._runs.items()
        )
        self._loops = [x for x in source_loops(counts.module, self._runs) if self._is_shown(x)]
        self._reasons = {loop: self._reason(loop) for loop in self._loops}
        self.advice = list(self._advise())

    def rows(self) -> Iterator[dict[str, Any]]:
        for loop, reason in self._reasons.items():
            is_inner = not loop.inner or reason
            yield {
                "kernel": self._name,
                "line": loop.frame.line,
                "source": source_of(loop.frame.file, loop.frame.line),
                "op": "loop" if is_inner else "outer loop",
                "executed": loop.executed,
                "vector_bits": loop.main.bits if is_inner else None,
                "limited_by": reason.cause if reason else None,
                "flops": loop.flops,
                "lanes": loop.main.lanes if is_inner else None,
                "function": numbas_function(loop.path) or loop.frame.function,
                "llvm": reason.llvm or None if reason else None,
            }

    def _advise(self) -> Iterator[Advice]:
        """A helper's loop may stand in several places in the code, and gets advice once."""
        remedies = Remedies(self._function, self._arguments)
        copies: dict[tuple[Frame, Frame, Reason], list[SourceLoop]] = defaultdict(list)
        for loop, reason in self._reasons.items():
            if reason and reason.cause != "chosen width":
                copies[loop.frame, loop.path[-1], reason].append(loop)
        for (frame, _, reason), loops in copies.items():
            cost = sum(each.executed for each in loops)
            if cost < max(_LEAST_SHARE * self._executed, 1):
                continue
            loop = max(loops, key=lambda each: each.executed)
            is_strided = any(each.is_strided for each in self._attempts_on(loop))
            reason, remedy = remedies.for_loop(loop, reason, self._functions_in(loop), is_strided)
            self._reasons |= dict.fromkeys(loops, reason)
            if reason.cause != "short loop" and (length := self._length_if_short(loop)):
                remedy += f" But it has only about {length} iterations. {BY_HAND['short loop']}"
            library = numbas_function(loop.path)
            subject = f"The loop in Numba's {library}" if library else "The loop"
            message = f"{subject} {self._verdict(loop)}. {remedy}"
            yield Advice("not_vectorized", self._name, frame.file, frame.line, message, cost)

    def _length_if_short(self, loop: SourceLoop) -> int | None:
        """The iterations of an inner loop that is too short to gain from any remedy."""
        entries, attempts = loop.entries(self._runs), self._attempts_on(loop)
        if entries <= self._calls or not attempts or loop.inner:
            return None
        work = sum(version.work for version in loop.versions)
        length = round(work / entries / max(len(working(attempts[0].operations)), 1))
        return length if length < _FEWEST_ITERATIONS else None

    def listing(self) -> Listing:
        remarks = []
        for loop, reason in self._reasons.items():
            share = loop.executed / max(self._executed, 1)
            cost = f"{share:.0%} of the instructions" if loop.executed else "did not run"
            library = numbas_function(loop.path)
            subject = f"Numba's {library}" if library else "It"
            text = f"{subject} {self._verdict(loop)} ({cost})."
            if any(x.opcode == "fpext" for x in loop.main.data) and not loop.inner:
                text += " It widens float32 to float64; look for a Python number, such as 0.5."
            is_slow = bool(reason and reason.cause != "chosen width" and share >= _LEAST_SHARE)
            remarks.append(Remark(*loop.frame[:2], text, is_slow))
            unrolled = f"It is unrolled into the loop at line {loop.frame.line}."
            remarks += [Remark(*frame[:2], unrolled) for frame in loop.unrolled]
        remarks += self._remarks_on_lost_loops({(x.file, x.line) for x in remarks})
        calls = f"{self._calls:,} call{'s' * (self._calls > 1)}"
        summary = [
            f"{calls}, {self._executed:,} instructions of LLVM's IR. "
            f"This CPU's vectors have {WIDEST_BITS} bits."
        ]
        summary += ["No loop is left in its code."] * (not self._loops)
        types = ", ".join(map(str, self._arguments))
        return Listing(f"{self._name}({types})", summary, dict.fromkeys(remarks))

    def _remarks_on_lost_loops(self, known: set[tuple[str, int]]) -> Iterator[Remark]:
        code = self._function.py_func.__code__
        for step in dis.get_instructions(code):
            line = step.positions and step.positions.lineno
            if step.opname == "FOR_ITER" and line and (code.co_filename, line) not in known:
                yield Remark(code.co_filename, line, "It was removed, or fused with another loop.")

    def _is_shown(self, loop: SourceLoop) -> bool:
        """Numba's own loops over shapes, and those for cases that did not arise, are not."""
        if loop.path[-1].is_users:
            return True
        return not loop.inner and loop.executed >= max(0.005 * self._executed, 1)

    def _verdict(self, loop: SourceLoop) -> str:
        """What is to be said of a loop, as the predicate of a sentence."""
        main, reason = loop.main, self._reasons[loop]
        if reason and main.lanes == 1:
            return f"is scalar, because {reason.text}"
        if loop.inner:
            return "is an outer loop"
        if main.lanes == 1:
            callee = next((x.callee for x in main.runs if x.callee.startswith("llvm.mem")), None)
            return f"became a call of {callee.split('.')[1]}" if callee else "is no longer a loop"
        verdict = f"runs at {main.bits} bits, {main.lanes} elements at a time"
        if reason:
            return f"{verdict}, but {reason.text}"
        is_mixed = 0 < loop.vector_share < 0.9
        return verdict + f", for {loop.vector_share:.0%} of its work" * is_mixed

    def _reason(self, loop: SourceLoop) -> Reason | None:
        """What keeps a loop from being vector code, wholly or in part."""
        main = loop.main
        if loop.inner:
            ran = [op for x in loop.versions for op, runs in x.runs.items() if runs > self._calls]
            if allocates(ran):
                return Reason(
                    "allocation", "it holds another loop, and allocates an array each time"
                )
            if loop.flops <= sum(each.flops for each in loop.inner) or main.lanes > 1:
                return None
            return Reason("inner loop", "it holds another loop, and LLVM vectorizes only the inner")
        math = scalar_math(main.data)
        if main.lanes > 1:
            if main.single_accesses and not math:
                moves = " and ".join(sorted({f"{x.opcode}s" for x in main.single_accesses}))
                return Reason("indexing", f"it {moves} one element at a time")
            return math
        if (widest := loop.widest).lanes > 1:
            cause = loop.why_passed_by(self._runs)
            return Reason(cause, f"its {widest.bits}-bit form {_PASSED_BY[cause]}")
        if not loop.is_a_loop:
            return None
        if main.loop and self._counts.module.hints(main.loop).get(CHOSEN) == 1:
            return Reason("chosen width", "wb.vectorized asked for that")
        reason = reason_for(self._attempts_on(loop))
        return math if math and reason.cause in ("cost model", "other") else reason

    def _attempts_on(self, loop: SourceLoop) -> list[Attempt]:
        """The run that collects LLVM's remarks may inline a call that Numba's did not."""
        same = [each for each in self._attempts if each.path[-1] == loop.path[-1]]
        around = [each for each in self._attempts if is_within(loop.path, each.path)]
        return [each for each in same if each.path == loop.path] or same or around

    @cached_property
    def _attempts(self) -> list[Attempt]:
        return vectorize(self._counts.compiled)[1]

    def _functions_in(self, loop: SourceLoop) -> str:
        """The user's functions whose statements make up a loop."""
        paths = (self._counts.module.path(each.location) for each in loop.main.data)
        frames = filter(None, (loop.frame, *map(users_frame, paths)))
        return " and ".join(dict.fromkeys(frame.function for frame in frames))
