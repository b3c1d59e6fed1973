"""Run Triton's IR on the CPU, many programs at a time."""
