"""Put the loop vectorizer's remarks plainly."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from workbench.codegen.numba_loops.llvm_text import Operation, Path, users_frame
from workbench.codegen.numba_loops.vectorizer import Attempt

Cause = Literal[
    "call",
    "allocation",
    "early exit",
    "unknown length",
    "indexing",
    "dependence",
    "carried value",
    "running maximum",
    "order of a sum",
    "cost model",
    "other",
    # These are found by running the code, or by reading it.
    "stride",
    "overlap",
    "short loop",
    "inner loop",
    "chosen width",
]

# A loop may have several causes. The first of these is the one to mend first.
_PATTERNS: dict[Cause, str] = {
    "call": r"call instruction|library call",
    "early exit": r"early exit|exiting block|faulting load|control flow is not understood",
    "unknown length": r"uncountable|could not determine number of loop iterations",
    "carried value": r"could not be identified|is used outside the loop|loop-carried",
    "indexing": r"cannot identify array bounds|reorder memory operations|indirect",
    "dependence": r"unsafe dependent|invariant address|uniform address|is unsafe|cannot check mem",
    "order of a sum": r"reorder floating-point",
    "cost model": r"vectorization is not beneficial|trip count|too small",
    "other": r"loop not vectorized: ",
}
_ALLOCATION = r"NRT_MemInfo_\w*alloc|NRT_Allocate"
_CALLEES = {
    _ALLOCATION: "allocates memory",
    r"NRT_(in|de)cref": "counts the references to an array",
    r"numba_(rnd|get_\w*random)": "draws a random number",
    r"numba_(list|dict)": "uses a typed list or dict",
    r"numba_gil|Py[A-Z_]": "calls into Python",
    r"llvm\.mem": "copies or fills an array",
}


class Reason(NamedTuple):
    cause: Cause
    text: str
    """It follows "because"."""
    llvm: str = ""
    """LLVM's own words."""


def reason_for(attempts: Sequence[Attempt]) -> Reason:
    """Why the copies of one loop were not vectorized, or not at the width that was asked for."""
    for cause, pattern in _PATTERNS.items():
        for attempt in attempts:
            for remark in attempt.remarks:
                if re.search(pattern, remark.text, re.IGNORECASE):
                    words = remark.text.removeprefix("loop not vectorized: ").partition(". ")[0]
                    cause = _narrowed(cause, attempt)
                    return Reason(cause, _plainly(cause, attempt, remark.path, words), words)
    return Reason("other", "LLVM left it so, and gave no reason")


def scalar_math(operations: Sequence[Operation]) -> Reason | None:
    names = dict.fromkeys(name_of_callee(x.callee) for x in operations if x.is_scalar_math)
    text = f"it calls the C library's {' and '.join(names)} for one element at a time"
    return Reason("call", text) if names else None


def name_of_callee(symbol: str) -> str:
    """A Numba function's symbol has each part of its name after its length."""
    if not symbol.startswith("_ZN"):
        return symbol.removeprefix("llvm.").partition(".")[0]
    rest, name = symbol[3:], symbol
    while found := re.match(r"\d+", rest):
        end = found.end() + int(found[0])
        name, rest = rest[found.end() : end], rest[end:]
    return name


def allocates(operations: Iterable[Operation]) -> bool:
    return any(re.match(_ALLOCATION, each.callee) for each in operations)


def _narrowed(cause: Cause, attempt: Attempt) -> Cause:
    if cause == "call" and allocates(attempt.operations):
        return "allocation"
    if cause == "carried value" and any(_is_maximum(x, attempt) for x in _carried(attempt)):
        return "running maximum"
    return cause


def _carried(attempt: Attempt) -> list[Operation]:
    """The values that pass between iterations, other than counters, sums and products."""
    steps = re.compile(r"f?(add|sub|mul)|and|x?or|getelementptr").fullmatch
    return [
        value
        for value in attempt.loop.header.operations
        if value.opcode == "phi"
        if not any(
            steps(x.opcode) and x.result in value.inputs and value.result in x.inputs
            for x in attempt.operations
        )
    ]


def _is_maximum(value: Operation, attempt: Attempt) -> bool:
    users = {each.opcode for each in attempt.operations if value.result in each.inputs}
    return "fcmp" in users and users <= {"fcmp", "select", "phi", "fpext"}


def _variables(values: Iterable[Operation], attempt: Attempt) -> str:
    """LLVM's names begin with the variables' own."""
    names = (re.match(r"([a-zA-Z]\w*)\.\d", each.result) for each in values)
    known = dict.fromkeys(name[1] for name in names if name and attempt.path[-1].is_users)
    return f" ({', '.join(known)})" * bool(known)


def _plainly(cause: Cause, attempt: Attempt, path: Path, words: str) -> str:
    is_a_statement = bool(path) and not path[-1].is_loop
    subject = _line(path if is_a_statement else (), attempt)
    match cause:
        case "call" | "allocation":
            return _call(attempt)
        case "early exit":
            return _early_exit(attempt)
        case "unknown length":
            return "the number of its iterations is not known when it starts"
        case "carried value":
            names = _variables(_carried(attempt), attempt)
            return f"each iteration needs a value from the one before{names}"
        case "running maximum":
            names = _variables((x for x in _carried(attempt) if _is_maximum(x, attempt)), attempt)
            return (
                f"it keeps a running maximum or minimum{names}, which LLVM cannot split for floats"
            )
        case "indexing":
            return f"LLVM cannot tell which elements {subject} touches, so iterations may clash"
        case "dependence" if found := re.search(r"safe vectorization factor (\d+)", words):
            return (
                f"an iteration uses what an earlier one stored, so only {found[1]} can run at once"
            )
        case "dependence":
            return f"{subject} may use an element that another iteration stores"
        case "order of a sum":
            return f"{subject} accumulates floats, and vectors would change the order of rounding"
        case "cost model":
            return "LLVM estimates that vectors would be no faster"
    return f"LLVM has no vector form for {subject}"


def _line(path: Path, attempt: Attempt) -> str:
    """A line of the user's, as the subject of a sentence about the loop."""
    frame, loop = users_frame(path), users_frame(attempt.path)
    if frame is None or loop is None or frame[:3] == loop[:3]:
        return "it"
    return f"line {frame.line}" + f" in {frame.function}" * (frame.function != loop.function)


def _call(attempt: Attempt) -> str:
    calls = [x for x in attempt.operations if x.opcode == "call"]
    for pattern, deed in _CALLEES.items():
        for call in calls:
            if re.match(pattern, call.callee):
                return f"{_line(attempt.module.path(call.location), attempt)} {deed}"
    if not (named := [x for x in calls if x.callee and not x.callee.startswith("llvm.")]):
        return "it makes a call that has no vector form"
    call = named[0]
    subject, name = _line(attempt.module.path(call.location), attempt), name_of_callee(call.callee)
    if call.callee.startswith("_ZN5numba"):
        return f"{subject} calls a function of Numba's own that is too large to inline"
    lack = "is not inlined" if call.callee.startswith("_ZN") else "has no vector form"
    return f"{subject} calls {name}, which {lack}"


def _early_exit(attempt: Attempt) -> str:
    """The test that ends the loop in the usual way has the loop's own line, or none."""
    defined = {each.result: each for each in attempt.operations}

    def path_of(branch: Operation) -> Path:
        test = defined.get(branch.inputs[0], branch)
        return attempt.module.path(test.location) or attempt.module.path(branch.location)

    subjects = dict.fromkeys(_line(path_of(branch), attempt) for branch in attempt.loop.exits)
    subject = next((each for each in subjects if each != "it"), "it")
    return f"{subject} can leave the loop early" if subject != "it" else "it can end early"
