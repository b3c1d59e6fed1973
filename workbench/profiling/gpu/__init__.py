"""Profile Triton kernels for a GPU that is not there."""

from workbench.profiling.gpu.assembling import profile_launches

__all__ = ["profile_launches"]
