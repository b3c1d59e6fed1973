"""Evaluate LLVM IR's integer arithmetic on the thread's number, for all of a program's threads.

What is the same for all threads, such as a pipeline's stage, moves every lane's address alike. It
is taken as its first value, or as 0.
"""

import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

NAME = r"%[\w.$-]+"
SHARED_POINTER = re.compile(
    r"ptr addrspace\(3\) (?:(?:nonnull|noundef|align \d+) )*"
    rf"({NAME}|@global_smem|getelementptr [^(]*\(.*?, i\d+ -?\d+\))"
)
_OPERAND = re.compile(
    rf"(?<= )({NAME}|<i\d+ [^>]*>|splat \([^)]*\)|-?\d+|true|false|poison|undef|zeroinitializer)"
    r"(?=[,)]| to |$)"
)
_TYPE = re.compile(r"(?:<(\d+) x )?\b(i\d+|half|bfloat|float|double|ptr)")
_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
_THREAD = re.compile(r"sreg\.tid\.x|workitem\.id\.x")
_UNIFORM = re.compile(r"sreg\.(n?cta|cluster)|workgroup\.id|load i\d+, ptr addrspace\(4\)")
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"shl": operator.lshift, "lshr": operator.rshift, "ashr": operator.rshift},
    **dict.fromkeys(("udiv", "sdiv"), operator.floordiv),
    **dict.fromkeys(("urem", "srem"), operator.mod),
}
_CASTS = ("zext", "sext", "freeze", "ptrtoint", "inttoptr", "addrspacecast")


def bytes_of(text: str) -> int:
    """The size of the first type in `text`."""
    found = _TYPE.search(text)
    assert found is not None, text
    return max(int(found[1] or 1) * (_FLOAT_BITS.get(found[2]) or int(found[2][1:])) // 8, 1)


class ThreadValues:
    """A value is [threads, elements], or None if it depends on data. A scalar has one element."""

    def __init__(self, function: str, warps: int, lanes: int) -> None:
        self._texts = dict(
            re.findall(rf"^\s+({NAME}) = (.*?)(?: #\d+)?(?:, !\w.*)?$", function, re.M)
        )
        self._threads, self._lanes = np.arange(warps * lanes)[:, None], lanes
        self._known: dict[str, Array | None] = {}

    def of(self, operand: str) -> Array | None:
        if operand.startswith("getelementptr"):
            return self._evaluate(operand)
        if operand not in self._texts:  # It is a constant, or an argument of the kernel.
            words = re.findall(r"i\d+ ([\w-]+)", operand) or [operand]
            numbers = [int(x) if x.lstrip("-").isdigit() else int(x == "true") for x in words]
            return np.zeros_like(self._threads) + numbers
        if operand not in self._known:
            self._known[operand] = None  # A loop leads back here.
            self._known[operand] = self._evaluate(self._texts[operand])
        return self._known[operand]

    def _evaluate(self, text: str) -> Array | None:
        opcode = text.partition(" ")[0]
        if _THREAD.search(text):
            return self._threads
        if _UNIFORM.search(text):
            return self.of("0")
        if opcode == "phi":  # What comes from before a loop is a constant, or has a lower number.
            incoming = re.findall(rf"\[ (.*?), {NAME} \]", text)
            incoming.sort(key=lambda x: int(x[1:]) if re.fullmatch(r"%\d+", x) else -1)
            return next((x for x in map(self.of, incoming) if x is not None), None)
        if opcode == "getelementptr":
            base, index = SHARED_POINTER.search(text), _OPERAND.findall(text)[-1]
            start, steps = self.of(base[1]) if base else None, self.of(index)
            return None if start is None or steps is None else start + steps * bytes_of(text)
        if opcode in ("load", "extractvalue", "fcmp") or " asm " in text:
            return None
        operands = [self.of(x) for x in _OPERAND.findall(text)]
        known = [x for x in operands if x is not None]
        if len(known) < len(operands):
            return None
        return (
            self._on_vectors(opcode, text, known)
            if "element" in opcode or "vector" in text
            else self._apply(opcode, text, known)
        )

    def _apply(self, opcode: str, text: str, operands: list[Array]) -> Array | None:
        if opcode in _BINARY:
            with np.errstate(divide="ignore"):
                return _BINARY[opcode](*operands)
        if opcode == "icmp" and (found := re.search(r" [su]?(eq|ne|[lg][te]) ", text)):
            return np.asarray(getattr(operator, found[1])(*operands), np.int64)
        if opcode == "select":
            return np.where(*operands)
        if opcode == "trunc":
            return operands[0] & (1 << min(int(re.findall(r"\bi(\d+)", text)[-1]), 62)) - 1
        if opcode in _CASTS:
            return -operands[0] if re.match(r"sext (<\d+ x )?i1\b", text) else operands[0]
        if found := re.search(r"@llvm\.[su](min|max)\.", text):
            return np.asarray(getattr(np, f"{found[1]}imum")(*operands))
        if re.search(r"readfirstlane|shfl\.sync\.idx", text):  # Both give the first lane's value.
            return operands["shfl" in text][self._threads[:, 0] // self._lanes * self._lanes]
        return None

    def _on_vectors(self, opcode: str, text: str, operands: list[Array]) -> Array | None:
        sizes = list(map(int, re.findall(r"<(\d+) x ", text)))

        def whole(value: Array, size: int) -> Array:
            return np.array(np.broadcast_to(value, (len(value), size)))

        if opcode == "extractelement":
            return np.take_along_axis(whole(operands[0], sizes[0]), operands[1], 1)
        if opcode == "insertelement":
            np.put_along_axis(vector := whole(operands[0], sizes[0]), operands[2], operands[1], 1)
            return vector
        if opcode == "shufflevector":
            both = np.hstack([whole(x, sizes[0]) for x in operands[:2]])
            return both[:, whole(operands[2], sizes[-1])[0]]
        if (found := re.search(r"vector\.reduce\.(\w+)", text)) and found[1] in _BINARY:
            return np.asarray(reduce(_BINARY[found[1]], whole(operands[0], sizes[0]).T))[:, None]
        return None
