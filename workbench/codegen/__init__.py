"""Compile for a target, and read what the compiler emitted. Importing this imports no compiler."""

from workbench.codegen.portable import interpret_cpu_launches, pickle_with_kernels

__all__ = ["interpret_cpu_launches", "pickle_with_kernels"]
