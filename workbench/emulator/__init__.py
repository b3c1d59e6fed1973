"""A GPU that isn't there. Importing this imports neither Triton nor Numba."""

from workbench.emulator.emulation import Emulation, emulate, emulating_cpu_launches
from workbench.emulator.findings import EmulationError, Finding

__all__ = ["Emulation", "EmulationError", "Finding", "emulate", "emulating_cpu_launches"]
