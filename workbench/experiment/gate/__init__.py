"""Decide whether a variant is right, before it is timed."""
