"""Judge another kernel's GEMM, and name its mistake."""
