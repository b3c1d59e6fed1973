"""Work out, from a kernel's LLVM IR, the address that each thread gives to shared memory.

Triton chooses a swizzle for each change of layout, by rules that differ between releases and
vendors. The code that it emits is plain integer arithmetic on the thread's number, so that is
evaluated here, for all the threads of a program at once. What is the same for all threads, such as
a pipeline's stage, moves every lane alike, and is taken as its first value or as 0.
"""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from workbench.triton_support.barriers import Place, places

Array = np.ndarray[Any, Any]

_WIDEST = 16
_NAME = r"%[\w.$-]+"
_SHARED = re.compile(
    r"ptr addrspace\(3\) (?:(?:nonnull|noundef|align \d+) )*"
    rf"({_NAME}|@global_smem|getelementptr [^(]*\(.*?, i\d+ -?\d+\))"
)
_OPERAND = re.compile(rf"{_NAME}|@global_smem|(?<![\w.<(-])-?\d+\b(?! x)|\btrue\b|\bfalse\b")
_TYPE = re.compile(r"(?:<(\d+) x )?\b(i\d+|half|bfloat|float|double|ptr)")
_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
_PTX = re.compile(r"\b(ld|st)\.shared\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_MATRIX = re.compile(r"\b(ld|st)matrix\.\S*?\b(m8n8|m16n16|m16n8|m8n16)\.x(\d)")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared.*?\],.*?\],\s*(\w+)")
_TRANSPOSING = re.compile(r"amdgcn\.ds\.read\.tr\d+\.b(\d+)")
_THREAD = re.compile(r"sreg\.tid\.x|workitem\.id\.x")
_UNIFORM = re.compile(r"sreg\.(n?cta|cluster)|workgroup\.id|load i\d+, ptr addrspace\(4\)")
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"shl": operator.lshift, "lshr": operator.rshift, "ashr": operator.rshift},
    **dict.fromkeys(("udiv", "sdiv"), operator.floordiv),
    **dict.fromkeys(("urem", "srem"), operator.mod),
}
_COMPARISONS = {x: getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_CASTS = ("zext", "sext", "trunc", "freeze", "bitcast", "ptrtoint", "inttoptr", "addrspacecast")


class SharedAccess(NamedTuple):
    """One instruction."""

    place: Place
    writes: bool
    lane_bytes: int
    addresses: Array | None
    """They are [warps, lanes], of the lanes that give one. None if they depend on data."""


def shared_accesses(llvm_ir: str, warps: int, lanes: int) -> Iterator[SharedAccess]:
    place_of = places(llvm_ir)
    for function in re.findall(r"^define .*?^}", llvm_ir, re.M | re.S):
        values = _Values(function, warps, lanes)
        for line, number in re.findall(r"^\s+(.*addrspace\(3\).*), !dbg !(\d+)", function, re.M):
            if (kind := _kind(line, lanes)) and (pointer := _SHARED.search(line)):
                writes, lane_bytes, giving = kind
                found = values.of(pointer[1])
                addresses = None if found is None else found.reshape(warps, lanes)[:, :giving]
                for start in range(0, lane_bytes, _WIDEST):  # The back end splits a wider vector.
                    part = None if addresses is None else addresses + start
                    yield SharedAccess(place_of(number), writes, min(lane_bytes, _WIDEST), part)


def _kind(line: str, lanes: int) -> tuple[bool, int, int] | None:
    """Whether an instruction writes, the bytes at each address, and how many lanes give one."""
    if found := _MATRIX.search(line):
        return found[1] == "st", 16, (16 if found[2] == "m16n16" else 8) * int(found[3])
    if found := _PTX.search(line):
        return found[1] == "st", int(found[2] or 1) * int(found[3]) // 8, lanes
    if found := _COPY.search(line):
        return True, int(found[1], 0), lanes
    if found := _TRANSPOSING.search(line):
        return False, int(found[1]) // 8, lanes
    if found := re.match(
        rf"(?:{_NAME} = load|(store)) (.*?)(?:,| {_NAME},) ptr addrspace\(3", line
    ):
        return bool(found[1]), _bytes(found[2]), lanes
    return None


def _bytes(text: str) -> int:
    found = _TYPE.search(text)
    assert found is not None, text
    return max(int(found[1] or 1) * (_FLOAT_BITS.get(found[2]) or int(found[2][1:])) // 8, 1)


class _Values:
    def __init__(self, function: str, warps: int, lanes: int) -> None:
        self._texts = dict(re.findall(rf"^\s+({_NAME}) = (.*?)(?:, !\w.*)?$", function, re.M))
        self._threads, self._lanes = np.arange(warps * lanes), lanes
        self._known: dict[str, Array | None] = {}

    def of(self, operand: str) -> Array | None:
        """An operand's value in each thread, or None if that is not known."""
        if operand.startswith("getelementptr"):
            return self._evaluate(operand)
        if operand not in self._texts:  # It is a constant, or an argument of the kernel.
            is_number = operand.lstrip("-").isdigit()
            return np.full_like(self._threads, int(operand) if is_number else operand == "true")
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
            incoming = re.findall(r"\[ (.*?), %[\w.$-]+ \]", text)
            incoming.sort(key=lambda x: int(x[1:]) if x[1:].isdigit() and x[0] == "%" else -1)
            return next((x for x in map(self.of, incoming) if x is not None), None)
        if opcode == "getelementptr":
            base, index = _SHARED.search(text), _OPERAND.findall(text)[-1]
            start, steps = base and self.of(base[1]), self.of(index)
            return None if start is None or steps is None else start + steps * _bytes(text)
        operands = [self.of(x) for x in _OPERAND.findall(re.sub(r" #\d+$", "", text))]
        known = [x for x in operands if x is not None]
        if len(known) < len(operands) or re.search(r"<\d+ x", text):
            return None
        return self._apply(opcode, text, known)

    def _apply(self, opcode: str, text: str, operands: list[Array]) -> Array | None:
        if opcode in _BINARY:
            with np.errstate(divide="ignore"):
                return _BINARY[opcode](*operands)
        if opcode == "icmp" and (found := re.search(r" [su]?(eq|ne|[lg][te]) ", text)):
            return np.asarray(_COMPARISONS[found[1]](*operands), np.int64)
        if opcode == "select":
            return np.where(*operands)
        if opcode == "trunc":
            return operands[0] & (1 << int(text.rpartition(" to i")[2])) - 1
        if opcode in _CASTS:
            return -operands[0] if text.startswith("sext i1 ") else operands[0]
        if found := re.search(r"@llvm\.[su](min|max)\.", text):
            return np.asarray(getattr(np, f"{found[1]}imum")(*operands))
        if re.search(r"readfirstlane|shfl\.sync\.idx", text):  # Both give the first lane's value.
            return operands["shfl" in text][self._threads - self._threads % self._lanes]
        return None
