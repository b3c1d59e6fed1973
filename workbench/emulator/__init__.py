"""A GPU that isn't there. Importing this imports neither Triton nor Numba."""

from workbench.emulator.emulation import (
    Emulation,
    count_configs,
    current_options,
    current_target,
    emulate,
    emulating_cpu_launches,
    move_to_gpu,
    suspended,
)
from workbench.emulator.findings import EmulationError, Finding, Findings
from workbench.emulator.options import Options

__all__ = [
    "Emulation",
    "EmulationError",
    "Finding",
    "Findings",
    "Options",
    "count_configs",
    "current_options",
    "current_target",
    "emulate",
    "emulating_cpu_launches",
    "move_to_gpu",
    "suspended",
]
