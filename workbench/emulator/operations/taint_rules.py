"""The ways in which many operations pass on a taint; executor/tainting.py says what one is.

A rule takes the operation, the function that computes its value, its operands and their taints.
It returns the result's taint. An operand that is clean has the taint None.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array

Values = Sequence[Array]
Taints = Sequence[Array | None]
Function = Callable[..., Any]
Rule = Callable[[Operation, Function, Values, Taints], Any]


def worst(taints: Taints) -> Any:
    present = [taint for taint in taints if taint is not None]
    return reduce(np.maximum, present) if present else None


def or_clean(taint: Array | None, like: Array) -> Array:
    return np.zeros((1,) * like.ndim, np.int16) if taint is None else taint


def elementwise(_op: Operation, _function: Function, _values: Values, taints: Taints) -> Any:
    return worst(taints)


def moved(_op: Operation, function: Function, values: Values, taints: Taints) -> Any:
    """The operation only moves elements, so it moves their taints in the same way."""
    return function(*map(or_clean, taints, values))
