"""The ready experiments that notebooks and benchmarks share."""
