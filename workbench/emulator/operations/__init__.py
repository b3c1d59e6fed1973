"""Each operation of TTIR: its value, its taint, its flops and its role in memory.

Loops, branches and calls are the executor's.
"""

from workbench.emulator.operations import (  # noqa: F401 (each defines its operations)
    accesses,
    arithmetic,
    casts,
    constants,
    dot,
    float_casts,
    integer_casts,
    libdevice,
    program,
    reductions,
    tiles,
)
from workbench.emulator.operations.inline_assembly import expand_assembly
from workbench.emulator.operations.registry import DEFINITIONS, UnsupportedError, flops_of, role_of

__all__ = ["DEFINITIONS", "UnsupportedError", "expand_assembly", "flops_of", "role_of"]
