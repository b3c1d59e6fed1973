"""Compile kernels, keep them on disk, and run their tasks on threads."""
