"""Run row-wise algorithms on simulated warps."""
