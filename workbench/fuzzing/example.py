"""The call that passes, taken apart into the arrays and the integers that can be varied."""

import keyword
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from workbench.experiment import operands
from workbench.experiment.cases import parameter_names
from workbench.experiment.gate.outputs import named_inputs
from workbench.experiment.operands import Arguments

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each array, by name. An integer argument counts as an array of that length."""
_TAKEN = {"torch", "wb", "functools", "function", "reference", "inputs", "gpu", "output"}


class Axis(NamedTuple):
    """An axis of an array. An integer argument has the number None."""

    name: str
    number: int | None

    def __str__(self) -> str:
        return self.name if self.number is None else f"{self.name}.shape[{self.number}]"

    def size(self, shapes: Shapes) -> int:
        return shapes[self.name][self.number or 0]


@dataclass(frozen=True)
class Operand:
    values: torch.Tensor
    """They are contiguous, and on the CPU."""
    order: tuple[int, ...]
    """The axes as they lie in memory, the outermost first."""
    is_numpy: bool
    is_on_gpu: bool
    requires_grad: bool

    @classmethod
    def of(cls, array: operands.Array) -> "Operand":
        tensor = operands.as_tensor(array)
        strides = array.strides if isinstance(array, np.ndarray) else array.stride()
        order = tuple(sorted(range(tensor.ndim), key=lambda axis: -abs(strides[axis])))
        moves = [axis for axis in order if tensor.shape[axis] > 1 and strides[axis]]
        return cls(
            tensor.to("cpu", memory_format=torch.contiguous_format, copy=True),
            tuple(range(tensor.ndim)) if moves == sorted(moves) else order,
            isinstance(array, np.ndarray),
            tensor.is_cuda,
            getattr(array, "requires_grad", False),
        )


class Example:
    """Each value inside the arguments' tuples, lists and dicts has a name, as in a test's code."""

    def __init__(
        self, inputs: Arguments, function: Callable[..., Any], reference: Callable[..., Any]
    ) -> None:
        parameters = parameter_names(reference, len(inputs))
        self.operands: dict[str, Operand] = {}
        self.integers: dict[str, int] = {}
        self.constants: dict[str, object] = {}
        self._names: list[str] = []
        leaves, self._structure = pytree.tree_flatten_with_path(inputs)
        seen: dict[int, str] = {}
        for (place, *path), leaf in leaves:
            name = self._new_name(f"{parameters[place.idx]}{pytree.keystr(tuple(path))}")  # type: ignore[attr-defined]
            if _can_be_varied(leaf):
                name = seen.setdefault(id(leaf), name)
                self.operands[name] = Operand.of(leaf)
            elif type(leaf) is int or isinstance(leaf, np.integer):
                self.integers[name] = int(leaf)
            else:
                self.constants[name] = leaf
            self._names.append(name)
        self.identifiers = {x: seen.get(id(y)) for x, y in named_inputs(reference, inputs).items()}
        """The name here of each array that the gate names."""
        fixed = operands.held((getattr(function, "__self__", function), self.constants))
        self.fixed_dtypes = {x.dtype for x in fixed.values()}
        """Those of the arrays that cannot be varied, such as a module's weights."""
        self.shapes: Shapes = {
            **{name: tuple(x.values.shape) for name, x in self.operands.items()},
            **{name: (value,) for name, value in self.integers.items()},
        }

    @property
    def axes(self) -> list[Axis]:
        """The axes of the arrays."""
        return [Axis(name, i) for name in self.operands for i in range(len(self.shapes[name]))]

    def arguments(self, values: Mapping[str, Any]) -> Arguments:
        return tuple(pytree.tree_unflatten([values[x] for x in self._names], self._structure))

    def _new_name(self, wanted: str) -> str:
        name = re.sub(r"\W+", "_", wanted).strip("_") or "x"
        while name in self._names or name in _TAKEN or keyword.iskeyword(name):
            name += "_"
        return name


def _can_be_varied(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter, np.ndarray)
    if not (is_plain and operands.arrays(value) and operands.is_numeric(value)):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return not str(value.dtype).endswith("_x2")  # torch cannot index or convert packed floats.
