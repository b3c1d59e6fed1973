"""The emulator's inner loops, in plain Numba on NumPy arrays."""
