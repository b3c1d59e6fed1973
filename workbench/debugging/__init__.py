"""`wb.trace`: a kernel's variables, and the line that makes an inf or a NaN."""

from workbench.debugging.api import trace
from workbench.debugging.differences import Difference
from workbench.debugging.result import Trace

__all__ = ["Difference", "Trace", "trace"]
