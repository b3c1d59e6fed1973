"""Read AArch64 instructions, in LLVM's generic syntax and in Apple's."""

import re
from collections.abc import Iterator

from workbench.codegen.control_flow import Registers, on_every_path
from workbench.instructions import Instruction

VECTOR_REGISTER = re.compile(r"\b[vqdshbz](\d+)\b")

# An SVE register is counted at its least width.
_BITS = {"b": 8, "h": 16, "s": 32, "w": 32, "d": 64, "x": 64, "q": 128, "z": 128}
_ACCESS = re.compile(r"(ld|st)(?:u?r(?:s?([bhw]))?|n?(p)|(?:nt)?[1-4](r?)s?[bhwd]?)")
_FMA = re.compile(r"fn?m(add|sub|ad|sb)|fn?ml[as]")
_ARITHMETIC = re.compile(r"f(add|sub|mul|div|sqrt|max|min)(nm)?|add|sub|mul|ml[as]|[su](max|min)")
_CROSS_LANE = re.compile(r"(zip|uzp|trn)[12]|ext|tb[lx]|f?(add|[su]?(max|min)(nm)?)[pv]")
_DOT_PRODUCT = re.compile(r"\w*(dot|mmla)")


def read_aarch64(lines: list[str]) -> Iterator[tuple[int, Instruction]]:
    """The instructions of one function that matter, each with the index of its line."""
    stack = {"sp", "x29"} if any(re.match(r"(mov|add) x29, sp", t) for t in lines) else {"sp"}
    tables = on_every_path(lines, _table_pointers)
    for index, text in enumerate(lines):
        mnemonic, _, rest = text.partition(" ")
        name = mnemonic.partition(".")[0]
        first = rest.lstrip("{ ").partition(",")[0]
        shape = re.search(r"\.(\d+)([bhsd])", text)
        bits = int(shape[1]) * _BITS[shape[2]] if shape else _BITS.get(first[:1], 0)
        is_vector = bool(VECTOR_REGISTER.match(first))

        if _FMA.fullmatch(name):
            yield index, Instruction("fma", text, bits, name)
        elif _DOT_PRODUCT.fullmatch(name):
            yield index, Instruction("matrix", text, bits, name)
            yield index, Instruction("arithmetic", text, bits)
        elif is_vector and _ARITHMETIC.fullmatch(name):
            yield index, Instruction("arithmetic", text, bits)
        elif _CROSS_LANE.fullmatch(name):
            yield index, Instruction("cross-lane", text, bits, name)

        access, address = _ACCESS.fullmatch(name), re.search(r"\[(sp|x\d+)[^\]]*\]", rest)
        if access and address:
            direction, size, pair, replicates = access.groups()
            if replicates or "}[" in rest:
                size = re.findall(r"\.\d*([bhsd])", text)[0]
            bits = _BITS[size] if size else bits
            count = 2 if pair else len(re.findall(r"\b[vz]\d+", rest.partition("}")[0])) or 1
            if address[1] in stack:
                if direction == "st" and is_vector:
                    yield index, Instruction("spill", text, bits * count, address[0])
            elif address[1] not in tables[index] and "CPI" not in rest:
                moved = Instruction("load" if direction == "ld" else "store", text, bits)
                yield from [(index, moved)] * count


def _table_pointers(text: str, before: Registers) -> Registers:
    """The registers that point at the compiler's own tables after this line."""
    written = re.match(r"(?!st|cmp|cmn|tst|[ct]bn?z)\S+ [xw](\d+)", text)
    if not written:
        return before
    register = {f"x{written[1]}"}
    return before | register if "CPI" in text else before - register
