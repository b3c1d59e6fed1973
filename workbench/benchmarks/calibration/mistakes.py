"""Describe an operator for the gate's calibration, and plant small mistakes in it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Function = Callable[..., Any]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BLOCK = 16


@dataclass(frozen=True)
class Operator:
    """A right way to compute something, and mistakes that are peculiar to it."""

    function: Function
    inputs: Callable[[torch.dtype], Sequence[Any]]
    mistakes: Mapping[str, Function] = field(default_factory=dict)
    reference: Function | None = None
    """This is called in float64. By default it is `function` itself."""
    has_backward: bool = True
    writes: tuple[int, ...] = ()
    """The positions of the inputs that it updates in place."""
    dtypes: Sequence[torch.dtype] = FLOATS
    target: str | None = None

    def exact(self, *inputs: Any) -> Any:
        """Compute the result in float64, and round what it writes back into the inputs."""
        wide = [_widened(x) for x in inputs]
        result = (self.reference or self.function)(*wide)
        for place in self.writes:
            inputs[place].copy_(wide[place])
        return result


def normal(*shapes: tuple[int, ...], scale: float = 1) -> Callable[[torch.dtype], list[Tensor]]:
    """Make inputs of these shapes from a normal distribution. `scale` applies to the first."""

    def inputs(dtype: torch.dtype) -> list[Tensor]:
        first, *rest = map(torch.randn, shapes)
        return [x.to(dtype) for x in (scale * first, *rest)]

    return inputs


def wide(x: Tensor) -> Tensor:
    """Return a 16-bit tensor in f32, as a kernel loads it."""
    return x.float() if x.dtype in FLOATS else x


def with_options(function: Function, **mistakes: Mapping[str, Any]) -> dict[str, Function]:
    """Make a wrong twin of `function` from each set of keywords."""
    return {name.replace("_", " "): partial(function, **x) for name, x in mistakes.items()}


def planted(operator: Operator, backward: bool) -> dict[str, Function]:
    """Return wrong twins of an operator. With `backward`, only their gradients are wrong."""
    function = operator.function
    if backward:
        changes = {"dropped tail": _without_tail, **_CHANGES}
        twins = {name: partial(_with_gradient, function, x) for name, x in changes.items()}
        own = operator.mistakes.items()
        return twins | {name: partial(_with_backward_of, function, x) for name, x in own}
    mistakes: dict[str, Function] = {
        name: partial(_with_result, operator, change) for name, change in _CHANGES.items()
    }
    if 0 not in operator.writes:
        mistakes["dropped tail"] = lambda x, *rest: function(_without_tail(x), *rest)
    for place in operator.writes:
        mistakes[f"lost write to input {place}"] = partial(_on_a_clone, function, place)
    return mistakes | dict(operator.mistakes)


def _widened(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1
    return value.double() if is_float else value


def _without_tail(x: Tensor) -> Tensor:
    """Zero what lies past the last whole block of a row."""
    width = x.shape[-1] if x.ndim else 1
    tail = width % _BLOCK if width > _BLOCK else 0
    return x * (torch.arange(width, device=x.device) < width - (tail or 1)).reshape(x.shape[-1:])


def _with_a_wrong_row(y: Tensor) -> Tensor:
    """Make one row in the middle repeat its neighbour."""
    rows = y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1).clone()
    rows[len(rows) // 3] = rows[len(rows) // 3 - 1]
    return rows.reshape(y.shape)


def _with_a_lost_write(y: Tensor) -> Tensor:
    """Leave one block in the middle at zero."""
    flat = y.reshape(-1).clone()
    flat[len(flat) // 3 :][:_BLOCK] = 0
    return flat.reshape(y.shape)


def _scaled(factor: float, y: Tensor) -> Tensor:
    return (y.float() * factor).to(y.dtype) if y.is_floating_point() and y.itemsize > 1 else y


_CHANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "wrong row": _with_a_wrong_row,
    "lost write": _with_a_lost_write,
    "5% scale": partial(_scaled, 1.05),
    "1% scale": partial(_scaled, 1.01),
}


def _with_result(operator: Operator, change: Callable[[Tensor], Tensor], *inputs: Any) -> Any:
    """Spoil the first output, or the first input that it writes if it returns nothing."""
    result = operator.function(*inputs)
    if result is None:
        written = inputs[operator.writes[0]]
        written.copy_(change(written))
        return None
    return change(result) if isinstance(result, Tensor) else (change(result[0]), *result[1:])


def _on_a_clone(function: Function, place: int, *inputs: Any) -> Any:
    return function(*inputs[:place], inputs[place].clone(), *inputs[place + 1 :])


def _with_gradient(
    function: Function, change: Callable[[Tensor], Tensor], x: Tensor, *rest: Any
) -> Any:
    (alias := x.view_as(x)).register_hook(change)
    return function(alias, *rest)


def _with_backward_of(function: Function, twin: Function, *inputs: Any) -> Any:
    """Return the function's values, with the twin's gradients."""
    right = function(*tree_map_only(Tensor, lambda x: x.detach().clone(), inputs))
    output = tree_map_only(Tensor, Tensor.clone, twin(*inputs))
    pairs = [(output, right)] if isinstance(output, Tensor) else zip(output, right, strict=True)
    for own, values in pairs:
        own.data.copy_(values)
    return output
