"""See which lane holds what, prove a reshape, and run softmax on a simulated warp."""

from workbench.lanes.algorithms import attention, online_softmax, softmax
from workbench.lanes.block import Block
from workbench.lanes.casts import shape_cast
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
from workbench.lanes.memory import memory_access
from workbench.lanes.tile import Tile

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
