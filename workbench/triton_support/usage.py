"""The registers and the spills of a compiled kernel, which Triton learns only from a driver."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton


def read_usage(compiled: Any) -> tuple[int, int]:
    """Return the registers of one thread, and the bytes that it spills."""
    if "cubin" in compiled.asm:
        return _cubin_usage(compiled.asm["cubin"], compiled.asm.get("ptx", ""))
    return _amdgcn_usage(compiled.asm["amdgcn"])


def _cubin_usage(cubin: bytes, ptx: str) -> tuple[int, int]:
    """Spills show as the stack, beside the arrays that libdevice keeps there, as for a sine."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", path]
        report = subprocess.check_output(command, text=True)
    arrays = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    return _largest(r"REG:(\d+)", report), max(_largest(r"STACK:(\d+)", report) - arrays, 0)


def _amdgcn_usage(assembly: str) -> tuple[int, int]:
    registers = _largest(r"\.vgpr_count:\s+(\d+)", assembly)
    return registers, 4 * _largest(r"\.vgpr_spill_count:\s+(\d+)", assembly)


def _largest(pattern: str, report: str) -> int:
    return max(map(int, re.findall(pattern, report)))
