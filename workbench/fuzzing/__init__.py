"""From one call that passes, find the inputs that break a function."""

from workbench.fuzzing.api import fuzz
from workbench.fuzzing.result import Failure, Fuzzing

__all__ = ["Failure", "Fuzzing", "fuzz"]
