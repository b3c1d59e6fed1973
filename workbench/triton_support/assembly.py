"""Read PTX, AMDGCN, and the binaries made from them."""

import hashlib
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.instructions import Instruction, Role
from workbench.triton_support.barriers import Place

ATOMIC = "atomic"

_PTX_ACCESS = re.compile(
    r"(ld|st|atom|red)\.(?:\S+\.)?global\S*?(?:\.v(\d))?\.(?:bf|[bfsu])(\d+)(?:x(\d))?\s"
)
_PTX_ASYNC_LOAD = re.compile(r"cp\.async\.c[ag]\.shared.*?\],.*?\],\s*(\w+)")
_PTX_INLINE = re.compile(r"// begin inline asm.*?// end inline asm", re.S)
_PTX_KINDS: dict[Role, re.Pattern[str]] = {
    "bulk copy": re.compile(r"cp\.(reduce\.)?async\.bulk(\.tensor)?(?=\S*\.global)"),
    "cross-lane": re.compile(r"shfl\.sync\.\w+|(redux|vote|match\.\w+|movmatrix)\.sync"),
    "matrix": re.compile(r"(wgmma\.mma_async|tcgen05\.mma|mma\.(sp\.)?sync)\S*"),
}

_AMD_ACCESS = re.compile(
    r"(?:buffer|global|flat)_(load|store)_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?"
)
_AMD_ATOMIC = re.compile(r"(?:buffer|global|flat)_atomic_\w+?(_x2|_[biuf]64)?\b")
_AMD_BITS = {"byte": 8, "short": 16, "dword": 32}
_AMD_KINDS: dict[Role, re.Pattern[str]] = {
    "cross-lane": re.compile(r"\w*?(dpp|permlane|readlane|ds_swizzle|ds_b?permute)"),
    "matrix": re.compile(r"(v_s?mfma\w+)"),
}


def read_instructions(stages: Mapping[str, Any]) -> list[Instruction]:
    return list(read_ptx(stages["ptx"]) if "ptx" in stages else read_amdgcn(stages["amdgcn"]))


def read_ptx(assembly: str) -> Iterator[Instruction]:
    # libdevice reads its own tables, for a sine say, through the read-only path. Triton does not.
    has_tables = "__cudart_" in assembly
    # From Triton 3.9, each line of inline assembly counts as one more line of the source.
    assembly = _PTX_INLINE.sub(lambda block: re.sub(r"\.loc\s.*", "", block[0]), assembly)
    # Triton's inline assembly puts several statements, or a predicate, on a line.
    source: Place = ()
    for statement in re.split(r"[;\n]", re.sub(r"//(?!.*@\[).*", "", assembly)):
        text = " ".join(statement.split())
        source = _source(text) or source
        body = re.sub(r"^\{? ?(@\S+ )?", "", text)
        if access := _PTX_ACCESS.match(body):
            bits = int(access[2] or 1) * int(access[3]) * int(access[4] or 1)
            if not (has_tables and body.startswith("ld.global.nc.")):
                kind = ATOMIC if access[1] in ("atom", "red") else ""
                yield Instruction(
                    "load" if access[1] == "ld" else "store", text, bits, kind, source
                )
        elif copy := _PTX_ASYNC_LOAD.match(body):
            yield Instruction("load", text, 8 * int(copy[1], 0), source=source)
        for role, pattern in _PTX_KINDS.items():
            if found := pattern.match(body):
                yield Instruction(role, text, kind=found[0])


def read_amdgcn(assembly: str) -> Iterator[Instruction]:
    source: Place = ()
    for line in assembly.splitlines():
        text = " ".join(line.partition(";")[0].split())
        source = _source(line) or source
        if access := _AMD_ACCESS.match(text):
            bits = _AMD_BITS[access[2]] * int(access[3] or 1)
            yield Instruction("load" if access[1] == "load" else "store", text, bits, source=source)
        elif atomic := _AMD_ATOMIC.match(text):
            yield Instruction("store", text, 64 if atomic[1] else 32, ATOMIC, source)
        for role, pattern in _AMD_KINDS.items():
            if line[:1].isspace() and (found := pattern.match(text)):
                yield Instruction(role, text, kind=found[1])


def _source(text: str) -> Place:
    """A `.loc` has the line and the column, and its comment has the callers'."""
    if not (found := re.match(r"\s*\.loc\s+\d+ (\d+) (\d+)", text)):
        return ()
    callers = re.findall(r"@\[ .*?:(\d+)(?::(\d+))? (?=[@\]])", text)
    return tuple((int(line), int(column or 0)) for line, column in (found.groups(), *callers))


def binary_hash(elf: bytes) -> str:
    """A hash of an ELF file's code and its tables of constants, which hold no names or lines."""
    return hashlib.sha256(sections(elf, rb"\.text|\.nv\.constant[1-9]")).hexdigest()[:16]


def sections(elf: bytes, names: bytes) -> bytes:
    """The contents of the sections whose names start with a match of this pattern."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    header_bytes, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    # Of each section's header: where its name is, where its contents are, and their size.
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * header_bytes) for i in range(count)]
    wanted, strings = re.compile(names), headers[names_index][1]
    return b"".join(
        elf[start : start + size]
        for name, start, size in headers
        if wanted.match(elf, strings + name)
    )
