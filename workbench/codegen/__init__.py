"""Compile for a target, and read what the compiler emitted. Importing this imports no compiler."""

from workbench.codegen.code import Code, Inspection
from workbench.codegen.inspection import TARGETS, NoLaunchError, inspect
from workbench.codegen.inspection import device_target as device_target
from workbench.codegen.portable import interpret_cpu_launches
from workbench.codegen.portable import pickle_with_kernels as pickle_with_kernels
from workbench.triton_support.targets import CompileError

__all__ = [
    "TARGETS",
    "Code",
    "CompileError",
    "Inspection",
    "NoLaunchError",
    "inspect",
    "interpret_cpu_launches",
]
