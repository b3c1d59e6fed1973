"""Which line of a kernel is slow, why, and what to change."""

from workbench.profiling.advice import Advice
from workbench.profiling.api import profile
from workbench.profiling.result import Profile

__all__ = ["Advice", "Profile", "profile"]
