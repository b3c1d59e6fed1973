"""An exact MXFP4 GEMM on small integers."""
