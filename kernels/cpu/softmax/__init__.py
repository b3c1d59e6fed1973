"""Softmax kernels: `rows` is the usual one; `columns` and `online` take the awkward shapes."""
