"""Compile for a target, and read what the compiler emitted. Importing this imports no compiler."""

from workbench.codegen.code import Code, Inspection
from workbench.codegen.inspection import TARGETS, NoLaunchError, device_target, inspect
from workbench.codegen.portable import interpret_cpu_launches, pickle_with_kernels
from workbench.kernels.gpu.targets import CompileError

__all__ = [
    "TARGETS",
    "Code",
    "CompileError",
    "Inspection",
    "NoLaunchError",
    "device_target",
    "inspect",
    "interpret_cpu_launches",
    "pickle_with_kernels",
]
