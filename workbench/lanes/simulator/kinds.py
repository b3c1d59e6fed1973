"""cubek's four kinds of tile, and the layouts that each can have."""

from typing import Literal, get_args

import numpy as np

from workbench.lanes.layouts.constructors import distribute, fragment
from workbench.lanes.layouts.layout import Layout, check_layout
from workbench.lanes.shapes import Shape

Kind = Literal["unit", "register", "whitebox", "bounce"]
KINDS = get_args(Kind)
_PRIVATE = ("unit", "register")


def layout_for(kind: Kind | None, layout: Layout | None, shape: Shape) -> Layout:
    """`layout` if it suits `kind`; without one, the kind's usual layout of a tile of `shape`."""
    if kind is not None and kind not in KINDS:
        raise ValueError(f"kind = {kind!r} is not a kind of tile; pass one of {KINDS}.")
    if layout is None:
        layout = distribute(shape, shape) if kind in _PRIVATE else _usual_fragment(shape)
    check_layout("layout", layout)
    if not layout.shape:
        raise ValueError(f"layout = {layout!r} has no rows; reshape it to (1,).")
    if kind in _PRIVATE and not _every_lane_holds_all(layout):
        raise ValueError(
            f"A {kind} tile is private to one lane, and layout = {layout!r} spreads it out; "
            "pass kind='whitebox', or leave the layout out."
        )
    if kind == "bounce" and (layout.warps > 1 or layout.replication > 1 or layout.padding):
        raise ValueError(
            f"A bounce tile fills one warp exactly once, and layout = {layout!r} does not; "
            "pass wb.lanes.fragment(shape), or kind='whitebox'."
        )
    return layout


def _usual_fragment(shape: Shape) -> Layout:
    try:
        return fragment(shape)
    except ValueError as error:
        raise ValueError(
            f"layout is left out, and the usual fragment does not fit these values ({error}) "
            "Pass a layout; wb.lanes.blocked pads to any shape."
        ) from None


def opaque_layout(layout: Layout) -> Layout:
    """A stand-in for a tensor core's undisclosed layout. No row operation may depend on it."""
    by_columns = np.arange(layout.size).reshape(layout.shape).T
    return Layout(layout.shape, by_columns.reshape(layout.lanes, -1), name="opaque fragment")


def _every_lane_holds_all(layout: Layout) -> bool:
    held = np.sort(layout.elements(), axis=1)
    return layout.slots == layout.size and bool((held == np.arange(layout.size)).all())
