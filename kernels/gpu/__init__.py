"""Triton kernels. They take raw pointers: `workbench` checks the arguments."""
