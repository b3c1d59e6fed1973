"""The emulator's inner loops: plain Numba on NumPy arrays, outside the SIMD layer."""
