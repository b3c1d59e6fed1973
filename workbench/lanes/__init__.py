"""See which lane holds what, prove a reshape, and run softmax on a simulated warp."""

from workbench.lanes.constructors import (
    blocked,
    distribute,
    fragment,
    linear,
    mfma,
    mma,
    row_mapping,
)
from workbench.lanes.layout import Layout

__all__ = ["Layout", "blocked", "distribute", "fragment", "linear", "mfma", "mma", "row_mapping"]
