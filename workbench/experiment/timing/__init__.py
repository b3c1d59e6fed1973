"""Time the variants that have passed the gate."""
