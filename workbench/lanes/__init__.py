"""See which lane holds what, prove a reshape, and run softmax on a simulated warp."""

from workbench.lanes.layouts.casts import shape_cast
from workbench.lanes.layouts.constructors import (
    blocked,
    distribute,
    fragment,
    linear,
    mfma,
    mma,
    row_mapping,
)
from workbench.lanes.layouts.layout import Layout
from workbench.lanes.layouts.memory import memory_access
from workbench.lanes.simulator.algorithms import attention, online_softmax, softmax
from workbench.lanes.simulator.block import Block
from workbench.lanes.simulator.tile import Tile

__all__ = [
    "Block",
    "Layout",
    "Tile",
    "attention",
    "blocked",
    "distribute",
    "fragment",
    "linear",
    "memory_access",
    "mfma",
    "mma",
    "online_softmax",
    "row_mapping",
    "shape_cast",
    "softmax",
]
