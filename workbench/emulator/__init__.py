"""A GPU that isn't there. Importing this imports neither Triton nor Numba."""

from workbench.emulator.emulation import (
    Emulation,
    current_options,
    current_target,
    emulate,
    emulating_cpu_launches,
    move_to_gpu,
    suspended,
)
from workbench.emulator.findings import EmulationError, Finding, Findings

__all__ = [
    "Emulation",
    "EmulationError",
    "Finding",
    "Findings",
    "current_options",
    "current_target",
    "emulate",
    "emulating_cpu_launches",
    "move_to_gpu",
    "suspended",
]
