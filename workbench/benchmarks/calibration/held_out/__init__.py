"""Operators that were written after the gate, to score it on what it was not fitted to."""

from workbench.benchmarks.calibration.held_out import libraries, quantizers, serving, training
from workbench.benchmarks.calibration.mistakes import Operator


def held_out() -> dict[str, Operator]:
    """There are 40, or fewer where Liger or FLA is not installed."""
    return training.OPERATORS | quantizers.OPERATORS | serving.OPERATORS | libraries.installed()
