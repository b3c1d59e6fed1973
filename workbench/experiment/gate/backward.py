"""Make a forward function into one that also returns its inputs' gradients."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from workbench.experiment.cases import parameter_names
from workbench.experiment.definition import Variant
from workbench.experiment.gate.outputs import Outcome
from workbench.experiment.operands import Arguments, as_arguments, leaves
from workbench.observation import current_observation

_FIRST_SEED = 0x9E3779B1  # With a seed that users take, the gradient would repeat an input.


class Backward:
    """The gradient of an input is named after the reference's parameter: `dq` for `q`."""

    def __init__(
        self, reference: Callable[..., Any], inputs: Arguments, wanted: bool | Collection[str]
    ) -> None:
        known = {name: place for place, name in enumerate(parameter_names(reference, len(inputs)))}
        self._places = known if wanted is True else {name: known.get(name, -1) for name in wanted}  # type: ignore[union-attr]
        if unknown := [name for name, place in self._places.items() if place < 0]:
            raise ValueError(f"backward names {unknown[0]!r}; choose from {list(known)}.")
        if not self.sources(inputs):
            raise ValueError("backward finds no floating torch tensor among the inputs.")

    def sources(self, inputs: Arguments) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        for name, place in self._places.items():
            for path, leaf in leaves(inputs[place], f"d{name}"):
                if isinstance(leaf, torch.nn.Module):
                    found |= {
                        f"{path}.{n}": x for n, x in leaf.named_parameters() if x.requires_grad
                    }
                elif isinstance(leaf, torch.Tensor) and _is_float(leaf):
                    found[path] = leaf
        return found

    def tracked(self, inputs: Arguments) -> dict[str, torch.Tensor]:
        return {name: x.requires_grad_() for name, x in self.sources(inputs).items()}

    def of_reference(self, reference: Callable[..., Any]) -> Callable[..., Any]:
        return _Differentiated(reference, self, is_reference=True)

    def of(self, variant: Variant) -> Variant:
        function, prepare = _Differentiated(variant.function, self), variant.prepare
        if prepare is None:
            return replace(variant, function=function)

        def prepare_tracked(*inputs: Any) -> Arguments | None:
            sources = self.tracked(inputs)
            with torch.enable_grad():
                prepared = prepare(*inputs)
            return None if prepared is None else (_Sources(sources), *as_arguments(prepared))

        return replace(variant, function=function, prepare=prepare_tracked)


class _Sources:
    """This carries the inputs that `prepare` has made the arguments of, to differentiate by."""

    __slots__ = ("tensors",)  # They are no arguments, so the search for arrays must not find them.

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.tensors = tensors


@dataclass
class _Differentiated:
    function: Callable[..., Any]
    backward: Backward
    is_reference: bool = False
    upstream: list[torch.Tensor] | None = None

    def __call__(self, *arguments: Any) -> Outcome:
        if is_prepared := isinstance(arguments[0], _Sources):
            sources, arguments = arguments[0].tensors, arguments[1:]
        else:
            sources = self.backward.tracked(arguments)
        with torch.enable_grad():
            output = self.function(*arguments)
        floats = [x for _, x in leaves(output) if isinstance(x, torch.Tensor) and _is_float(x)]
        if not any(x.requires_grad for x in floats):
            raise TypeError(
                "backward= needs an output that autograd can follow; compute it in torch, "
                "or in a torch.autograd.Function."
            )
        is_judged = self.is_reference or current_observation() is not None
        if is_judged or self.upstream is None:  # A backward pass may write over these two.
            self.upstream = [_upstream(x, place) for place, x in enumerate(floats)]
            output = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), output)
        pairs = [pair for pair in zip(floats, self.upstream, strict=True) if pair[0].requires_grad]
        gradients = torch.autograd.grad(
            [x for x, _ in pairs],
            list(sources.values()),
            [upstream for _, upstream in pairs],
            retain_graph=is_prepared,
            materialize_grads=True,
        )
        dense = (x.to_dense() if is_judged else x for x in gradients)
        return Outcome(output, dict(zip(sources, dense, strict=True)))


def _is_float(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


def _upstream(output: torch.Tensor, place: int) -> torch.Tensor:
    """Return an upstream gradient that f16 and bf16 both hold exactly, the same for all."""
    generator = torch.Generator().manual_seed(_FIRST_SEED + place)
    values = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    values = values.half().bfloat16().add_(values.sign() / 8).to(output.device, output.dtype)
    return values * 1  # A probe's noise reaches only the result of an operation.
