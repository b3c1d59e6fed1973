"""Loops that do nothing but move bytes or multiply, to find the machine's limits."""
