"""Say how an operation came to one element of its result."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode
from workbench.emulator.ir.values import NARROW, Array

_SIGNS = {"addf": "+", "subf": "-", "mulf": "*", "remf": "%"} | dict.fromkeys(
    ("divf", "approx_divf", "precise_divf"), "/"
)
_CASTS = ("truncf", "extf", "fp_to_fp", "sitofp", "uitofp")
_REDUCTIONS = {"arith.addf": "a sum", "arith.mulf": "a product"}


@cache
def dtype_name(element: str) -> str:
    """torch's name for an element type of the IR."""
    if element in NARROW:
        return NARROW[element].numpy_name
    return "bool" if element == "i1" else {"f": "float", "i": "int"}[element[0]] + element[1:]


def deed(
    op: Operation, operands: Sequence[Array], index: tuple[int, ...], value: float
) -> tuple[str, tuple[float, ...]]:
    """Return what a program does, and the operands. `index` starts with the program's row."""
    name, result = op.name.partition(".")[2], op.result_types[0]
    # An atomic's operands are what it found and what it was given.
    types = [result] * 2 if name == "atomic_rmw" else op.operand_types
    tiles = [decode(x, kind.element) for x, kind in zip(operands, types, strict=False)]
    dtype = dtype_name(result.element)
    if name == "dot":
        a, b, c = tiles
        row, column = _at(a, index[:-1]), _at(b.mT, (*index[:-2], index[-1]))
        row, column = np.broadcast_arrays(row, column)
        k = int(np.argmax(np.abs(row.astype(np.float64) * column)))  # The first NaN, if any.
        terms = float(row[k]), float(column[k]), float(_at(c, index))
        term = "the term {:g} * {:g}, added to {:g}".format(*terms)
        return f"gets {value} in {dtype} from a tl.dot with {term}", terms
    if name in ("reduce", "scan"):
        axis = op.integer("axis") + 1
        others = index if name == "reduce" else (*index[:axis], *index[axis + 1 :])
        line = _at(np.moveaxis(tiles[0], axis, -1), others)
        ends = float(line.min()), float(line.max())
        body = op.regions[0][0].operations
        what = (_REDUCTIONS.get(body[0].name) if len(body) == 2 else None) or f"a tl.{name}"
        return (
            f"gets {value} in {dtype} from {what} of values from {ends[0]:g} to {ends[1]:g}",
            ends,
        )
    if op.name.startswith("asm."):
        return f"gets {value} in {dtype} from inline assembly", ()
    if op.regions or any(kind.shape != result.shape for kind in types):
        return f"gets {value} in {dtype} from tl.{name}", ()
    values = [_at(x, index).item() for x in tiles]
    if name == "bitcast":
        return f"takes the bits {values[0]!r} as {dtype}, which is {value}", tuple(values)
    shown = [f"{x:g}" for x in values]
    if name == "atomic_rmw":
        return f"adds {shown[1]} to {shown[0]} in memory, and gets {value} in {dtype}", tuple(
            values
        )
    if name in _CASTS:
        return f"casts {shown[0]} to {dtype}, which gives {value}", tuple(values)
    function = op.attributes.get("symbol", name).removeprefix("precise_")
    sign = _SIGNS.get(name)
    formula = f" {sign} ".join(shown) if sign else f"{function}({', '.join(shown)})"
    return f"computes {formula} = {value} in {dtype}", tuple(values)


def _at(tile: Array, index: tuple[int, ...]) -> Array:
    """An axis of length 1 stands for any length."""
    return tile[tuple(min(i, size - 1) for i, size in zip(index, tile.shape, strict=False))]  # type: ignore[no-any-return]
