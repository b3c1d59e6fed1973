"""MX kernels: the codec, and an exact GEMM on small integers."""
