"""The operations that make offsets and masks, on values that are kept `Separable`.

A rule takes an operation and returns a shortcut. That takes the operands, and returns the result,
or None to have it computed element by element. Sums and products wrap alike however they are
grouped. Only widening and comparing need to know that `head + tail` does not.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.separable import Separable, Value, dense
from workbench.emulator.ir.values import DTYPES, Array
from workbench.emulator.native.arithmetic import extremes

Shortcut = Callable[..., Value | None]
Rule = Callable[[Operation], Shortcut | None]

LEAST_ELEMENTS = 4096
"""A smaller array is made in less time than it takes to keep it apart."""
_WIDE = ("i32", "i64")
_ORDERS = {2: np.less, 3: np.less_equal, 4: np.greater, 5: np.greater_equal}


def with_shortcut(shortcut: Shortcut, function: Callable[..., Array]) -> Callable[..., Value]:
    def run(*operands: Any) -> Value:
        x, y = operands[0], operands[-1]  # There are one or two.
        if type(x) is type(y) is np.ndarray and x.size * y.size < LEAST_ELEMENTS:
            return function(*operands)
        result = shortcut(*operands)
        return function(*map(dense, operands)) if result is None else result

    return run


def _combined(combine: np.ufunc, x: Value, y: Value) -> Separable | None:
    """The layout of a result follows its operands', so one that is transposed is left alone."""
    if (shape := _worthwhile_shape(x, y)) is None:
        return None
    heads, tails = [], []
    for value in (x, y):
        if isinstance(value, Separable):
            heads.append(value.head)
            tails.append(value.tail)
        elif not value.flags.c_contiguous:
            return None
        else:
            (heads if value.shape[-1] == 1 else tails).append(value)
    head, tail = (combine(*parts) if len(parts) > 1 else parts[0] for parts in (heads, tails))
    return Separable(head, tail, shape)


def _worthwhile_shape(x: Value, y: Value) -> tuple[int, ...] | None:
    if not (isinstance(x, Separable) or isinstance(y, Separable)):
        if (x.shape[-1] == 1) == (y.shape[-1] == 1):
            return None
        shape = tuple(map(max, x.shape, y.shape))
        return shape if math.prod(shape) >= max(LEAST_ELEMENTS, 2 * x.size, 2 * y.size) else None
    return tuple(map(max, x.shape, y.shape))


def _range_of(value: Value) -> tuple[int, int]:
    """Bounds on the elements, had no sum wrapped."""
    if not isinstance(value, Separable):
        return (value.item(),) * 2 if value.size == 1 else extremes(value.ravel())
    (a, b), (c, d) = _range_of(value.head), _range_of(value.tail)
    return a + c, b + d


def magnitude(value: Value) -> int:
    """A bound on the size of some integers."""
    low, high = _range_of(value)
    return max(-low, high)


def _widened(value: Value) -> Value:
    if isinstance(value, Separable) and value.head.itemsize == 8:
        return value
    if isinstance(value, Separable) and magnitude(value) < 2**31:
        return Separable(value.head.astype(np.int64), value.tail.astype(np.int64), value.shape)
    return dense(value).astype(np.int64, copy=False)


def _times(x: Value, factor: Any) -> Value:
    if isinstance(x, Separable):
        return Separable(x.head * factor, x.tail * factor, x.shape)
    return x * factor  # type: ignore[no-any-return]


def _on_wide_integers(shortcut: Shortcut) -> Rule:
    return lambda op: shortcut if op.operand_types[-1].element in _WIDE else None


@_on_wide_integers
def add(x: Value, y: Value) -> Value | None:
    return _combined(np.add, x, y)


@_on_wide_integers
def subtract(x: Value, y: Value) -> Value | None:
    return _worthwhile_shape(x, y) and _combined(np.add, x, _times(y, -1))  # type: ignore[return-value]


@_on_wide_integers
def multiply(x: Value, y: Value) -> Value | None:
    """A product stays apart if one factor is the same all over the tile."""
    x, y = (y, x) if isinstance(y, Separable) else (x, y)
    if isinstance(x, Separable) and not isinstance(y, Separable) and y.size == len(y):
        return Separable(x.head * y, x.tail * y, tuple(map(max, x.shape, y.shape)))
    return None


@_on_wide_integers
def extend(x: Value) -> Value | None:
    return _widened(x) if isinstance(x, Separable) else None


def add_to_pointer(op: Operation) -> Shortcut | None:
    width = DTYPES[str(op.result_types[0].pointee)].itemsize

    def shortcut(pointers: Value, offsets: Value) -> Value | None:
        if _worthwhile_shape(pointers, offsets) is None:
            return None
        offsets = _times(_widened(offsets), width)
        return _combined(np.add, pointers, offsets)

    return shortcut if op.operand_types[1].element in _WIDE else None


def both(op: Operation) -> Shortcut | None:
    is_mask = op.result_types[0].element == "i1"
    return (lambda x, y: _combined(np.logical_and, x, y)) if is_mask else None


def compare(op: Operation) -> Shortcut | None:
    """A bound usually lets a whole batch through, and the extremes are enough to tell."""
    order = _ORDERS.get(op.integer("predicate"))
    if order is None or op.operand_types[0].element not in _WIDE:
        return None
    limit = 1 << int(op.operand_types[0].element[1:]) - 1

    def shortcut(x: Value, y: Value) -> Value | None:
        if not (isinstance(x, Separable) or isinstance(y, Separable)):
            return None
        if not all(isinstance(each, Separable) or each.flags.c_contiguous for each in (x, y)):
            return None
        (a, b), (c, d) = _range_of(x), _range_of(y)
        if max(-a, b, -c, d) >= limit or order(a, d) != order(b, c):
            return None
        shape = tuple(map(max, x.shape, y.shape))
        answer = np.full((1,) * len(shape), order(a, d))
        return Separable(answer, answer, shape)

    return shortcut


def expand_dims(op: Operation) -> Shortcut | None:
    axis = op.integer("axis") + 1
    index = (*[slice(None)] * axis, None)

    def shortcut(x: Value) -> Value | None:
        if not isinstance(x, Separable):
            return None
        return Separable(x.head[index], x.tail[index], (*x.shape[:axis], 1, *x.shape[axis:]))

    return shortcut if axis < len(op.result_types[0].shape) else None
