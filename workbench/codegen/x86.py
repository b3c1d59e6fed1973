"""Read x86-64 instructions, in the AT&T syntax that LLVM prints."""

import re
from collections.abc import Iterator

from workbench.codegen.control_flow import Registers, on_every_path
from workbench.instructions import Instruction

VECTOR_REGISTER = re.compile(r"%[xyz]mm(\d+)")

_REGISTER_BITS = {"x": 128, "y": 256, "z": 512}
_SUFFIX_BITS = {"b": 8, "w": 16, "l": 32, "d": 32, "q": 64}
_FLOAT_BITS = {"h": 16, "s": 32, "d": 64}
_NO_ACCESS = re.compile(r"lea|nop|prefetch|call|j|lock|xadd|xchg|push|pop[wlq]")
_WRITE_ONLY = re.compile(r"k?mov|p?maskmov|pmov|extract|pextr|cvtps2ph|p?scatter|p?compress|set")
_READ_ONLY = re.compile(r"cmp|test|bt|i?div|i?mul")
_ARITHMETIC = re.compile(r"(add|sub|mul|div|sqrt|max|min)[ps][hsd]|p(add|sub|mul|max|min)")
_CROSS_LANE = re.compile(
    r"p?(shuf|perm|unpck|h(add|sub))|p?align|(extract|insert)[fi]|movhlps|movs[hl]dup"
)
_DOT_PRODUCT = re.compile(r"pmadd|pdp|dpbf16|tdp")


def read_x86(lines: list[str]) -> Iterator[tuple[int, Instruction]]:
    """The instructions of one function that matter, each with the index of its line."""
    stack = {"rsp", "rbp"} if "movq %rsp, %rbp" in lines else {"rsp"}
    tables = on_every_path(lines, _table_pointers)
    for index, text in enumerate(lines):
        mnemonic, rest, operands = _split(text)
        name = mnemonic.removeprefix("v")
        register = max(map(_REGISTER_BITS.__getitem__, re.findall(r"%([xyz])mm", rest)), default=0)

        if re.match(r"fn?m(add|sub)", name):
            yield index, Instruction("fma", text, _operand_bits(name, register), mnemonic)
        elif _DOT_PRODUCT.match(name):
            yield index, Instruction("matrix", text, register, mnemonic)
            yield index, Instruction("arithmetic", text, register)
        elif _ARITHMETIC.match(name):
            yield index, Instruction("arithmetic", text, _operand_bits(name, register))
        elif _CROSS_LANE.match(name):
            yield index, Instruction("cross-lane", text, register, mnemonic)

        if (address := re.search(r"\S*\((?:%(\w+))?[^)]*\)", rest)) and not _NO_ACCESS.match(name):
            spread = re.search(r"\{1to(\d+)\}", rest)
            bits = register // int(spread[1]) if spread else _operand_bits(name, register)
            writes = "(" in operands[-1] and not _READ_ONLY.match(name)
            if address[1] in stack:
                if writes and register:
                    yield index, Instruction("spill", text, bits, address[0])
            elif bits and address[1] not in ("rip", *tables[index]):
                if not (writes and _WRITE_ONLY.match(name)):
                    yield index, Instruction("load", text, bits)
                if writes:
                    yield index, Instruction("store", text, bits)


def _split(text: str) -> tuple[str, str, list[str]]:
    """The mnemonic, what follows it, and that as operands."""
    mnemonic, _, rest = re.sub(r"^\{\w+\} ", "", text).partition(" ")
    return mnemonic, rest, re.split(r", (?![^(]*\))", rest)


def _table_pointers(text: str, before: Registers) -> Registers:
    """The registers that point at the compiler's own tables after this line."""
    mnemonic, _, operands = _split(text)
    written = re.fullmatch(r"%(\w+)", operands[-1])
    if not written or _READ_ONLY.match(mnemonic):
        return before
    full_name = re.sub(r"^e|(?<=\d)d$", lambda part: "r" * (part[0] == "e"), written[1])
    if "LCPI" in operands[0] or (mnemonic == "movq" and operands[0][1:] in before):
        return before | {full_name}
    return before - {full_name}


def _operand_bits(name: str, register: int) -> int:
    """The width of an instruction's memory operand, given that of its widest vector register."""
    if found := re.fullmatch(r"mov[sz]([bwl])[wlq]|cvtu?si2s[hsd]([lq])", name):
        return _SUFFIX_BITS[found[1] or found[2]]
    if found := re.match(r"cvtt?s([hsd])2|(?!p).*s([hsd])$|(?:gather|scatter).p([sd])", name):
        return _FLOAT_BITS[found[1] or found[2] or found[3]]
    if not register:
        return _SUFFIX_BITS.get(name[-1], 0)
    if found := re.fullmatch(r"(?:mov|pinsr|pextr|pbroadcast|pgather.|pscatter.)([bwdq])", name):
        return _SUFFIX_BITS[found[1]]
    if found := re.fullmatch(r"pmov(?:[sz]x|us|s)?([bwdq])([bwdq])", name):
        narrow, wide = sorted(_SUFFIX_BITS[letter] for letter in found.groups())
        return register * narrow // wide
    if found := re.fullmatch(r"(?:broadcast|insert|extract)[fi](\d+)(?:x(\d))?", name):
        return int(found[1]) * int(found[2] or 1)
    if found := re.fullmatch(r"cvt\w+([xy])", name):
        return _REGISTER_BITS[found[1]]
    if re.fullmatch(r"cvtph2ps|cvtps2p[dh]|cvtu?dq2pd", name):
        return register // 2
    if re.fullmatch(r"mov[lh]p[sd]", name) or (name, register) == ("movddup", 128):
        return 64
    return 32 if name in ("insertps", "extractps") else register
