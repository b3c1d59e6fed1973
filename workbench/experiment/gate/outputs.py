"""Name the parts of an output, and take them as they stand when the variant returns."""

import ctypes
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch

from workbench.experiment import operands
from workbench.experiment.cases import parameter_names
from workbench.experiment.operands import Arguments, Array, arrays, as_tensor, leaves

_WINDOWS, _WINDOW_BYTES = 16, 256
_NUMERIC = (torch.Tensor, np.ndarray, np.generic, Number, list)


@dataclass
class Outcome:
    """All that a call has produced: its output, its inputs' gradients, and the inputs it wrote."""

    output: Any
    gradients: Mapping[str, torch.Tensor] = field(default_factory=dict)
    effects: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, result: object) -> "Outcome":
        return result if isinstance(result, Outcome) else cls(result)


def named_inputs(reference: Callable[..., Any] | None, inputs: Arguments) -> dict[str, Array]:
    """Name each array among the inputs after the reference's parameter that receives it.

    A call may put a new array under a name, so look a name up again after it.
    """
    found: dict[str, Array] = {}
    for name, value in zip(parameter_names(reference, len(inputs)), inputs, strict=True):
        # "output" is the name of what a call returns.
        found |= operands.held(value, "the input output" if name == "output" else name)
    return found


def parts(value: object, scalar_dtype: torch.dtype = torch.float64) -> dict[str, Any]:
    """Return a result's parts by name. `scalar_dtype` is the precision behind a bare float."""
    if isinstance(value, Outcome):
        others = {**value.gradients, **value.effects}
        return parts(value.output, scalar_dtype) | {
            name: as_tensor(x) for name, x in others.items()
        }
    found = dict(leaves(value, "output"))
    for name, leaf in found.items():
        if type(leaf) is float:
            found[name] = torch.tensor(leaf, dtype=scalar_dtype)
        elif isinstance(leaf, _NUMERIC) or operands.is_foreign_gpu_array(leaf):
            tensor = as_tensor(leaf)
            is_packed = str(tensor.dtype).endswith("_x2")  # torch cannot convert such a byte.
            found[name] = tensor.view(torch.uint8) if is_packed else tensor
    return found


def aliases(value: object) -> dict[str | int, list[str]]:
    """Return the parts that each name or position stands for in a dict of tolerances."""
    outcome = Outcome.of(value)
    output = outcome.output
    if isinstance(output, Mapping):
        members = [(key, item, f"[{key!r}]") for key, item in output.items()]
    elif isinstance(output, tuple | list) and list(parts(output)) != ["output"]:
        names = getattr(output, "_fields", None) or getattr(output, "__match_args__", ())
        names = names or range(len(output))
        members = [(names[i], item, f"[{i}]") for i, item in enumerate(output)]
    elif dataclasses.is_dataclass(output):
        members = [(key, item, f".{key}") for key, item in vars(output).items()]
    else:
        members = [("output", output, "")]
    named = {
        key: [name for name, _ in leaves(item, f"output{path}")] for key, item, path in members
    } | {name: [name] for name in (*outcome.gradients, *outcome.effects)}
    return {"output": list(parts(output)), **dict(enumerate(named.values())), **named}


def laziness(output: object) -> str | None:
    """Say so if a tensor in `output` may compute its values only when it is used."""
    for _, leaf in leaves(output):
        kind = type(leaf)
        if not isinstance(leaf, torch.Tensor) or kind is torch.Tensor:
            continue
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            is_lazy = not hasattr(leaf, "__tensor_flatten__")  # That names the tensors it holds.
        else:
            held = as_tensor(leaf).clone()
            is_lazy = not operands.same_bits(held, as_tensor(leaf.clone()))
        if is_lazy:
            return (
                f"it returns a {kind.__name__} that does not hold its values yet, so their work "
                "would go untimed; return a plain tensor"
            )
    return None


def peek(output: object) -> list[bytes]:
    """Read some of the output's memory, without giving another Python thread a turn."""
    seen = []
    with torch._C.DisableTorchFunction():
        for array in arrays(output):
            start, stop = operands.span(array)
            if start and (isinstance(array, np.ndarray) or array.is_cpu):
                step = max((stop - start) // _WINDOWS, _WINDOW_BYTES)
                for end in range(stop, start, -step):
                    size = min(_WINDOW_BYTES, end - start)
                    seen.append(ctypes.string_at(end - size, size))
    return seen


def fingerprint(output: object) -> list[object]:
    """Return enough of an answer to know it again."""
    found = (leaf for _, leaf in leaves(output))
    plain = [leaf for leaf in found if isinstance(leaf, Number | str | list)]
    return [*plain, *map(operands.sampled_bytes, arrays(output))]
