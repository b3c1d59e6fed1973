"""The registers and the spills of a compiled kernel, which Triton learns only from a driver."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from workbench.triton_support.assembly import sections

_REGISTERS, _STACK = 0x2F, 0x12  # EIATTR_REGCOUNT and EIATTR_MIN_STACK_SIZE.
_HAS_PAYLOAD = 4


def read_usage(compiled: Any) -> tuple[int, int]:
    """Return the registers of one thread, and the bytes that it spills."""
    if "cubin" in compiled.asm:
        return _cubin_usage(compiled.asm["cubin"], compiled.asm.get("ptx", ""))
    return _amdgcn_usage(compiled.asm["amdgcn"])


def _cubin_usage(cubin: bytes, ptx: str) -> tuple[int, int]:
    """Spills show as the stack, beside the arrays that libdevice keeps there, as for a sine."""
    arrays = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    info = sections(cubin, rb"\.nv\.info\x00")
    return max(_values(info, _REGISTERS)), max(max(_values(info, _STACK), default=0) - arrays, 0)


def _values(info: bytes, wanted: int) -> Iterator[int]:
    """An attribute's value for each function. Its payload is the function's symbol and that."""
    start = 0
    while start < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, start)
        if attribute == wanted:
            yield struct.unpack_from("<I", info, start + 8)[0]
        start += 4 + size * (form == _HAS_PAYLOAD)


def _amdgcn_usage(assembly: str) -> tuple[int, int]:
    registers = _largest(r"\.vgpr_count:\s+(\d+)", assembly)
    return registers, 4 * _largest(r"\.vgpr_spill_count:\s+(\d+)", assembly)


def _largest(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)))
