"""Keep a tile of offsets or a mask as two small arrays, for as long as that is possible.

Nearly every tile of pointers is `rows[:, None] + columns[None, :]`, and nearly every mask is
`rows[:, None] & columns[None, :]`. An access takes them in that form, and so never looks at each
element's pointer. Any other operation gets the whole array.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.emulator.ir.values import Array


@dataclass(slots=True, eq=False)
class Separable:
    """`head + tail`, which may wrap, or for bools `head & tail`. `head` has a last axis of 1."""

    head: Array
    tail: Array
    shape: tuple[int, ...]
    """The shape of the array that it stands for, to which both parts broadcast."""
    _whole: Array | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, programs: slice | Array) -> "Separable":
        head, tail = (x[programs] if len(x) > 1 else x for x in (self.head, self.tail))
        return Separable(head, tail, (len(np.empty((len(self), 0))[programs]), *self.shape[1:]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._whole is None:
            combine = np.logical_and if self.head.dtype == np.bool_ else np.add
            self._whole = combine(self.head, self.tail, out=np.empty(self.shape, self.head.dtype))
        return np.array(self._whole, dtype, copy=copy)


Value = Array | Separable


def dense(value: Value) -> Array:
    return value.__array__() if isinstance(value, Separable) else value
