"""Let a variant break the ties of a sort, a top-k or an argmax in its own way.

The reference's selections are recorded. If an output is the indices of one, and the variant has
picked other elements whose keys are equal to within rounding, the reference runs again with the
variant's choice. Whatever follows from the choice, such as routing weights, is then judged by it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from workbench.experiment.gate.noise import ReferenceMode

_SELECTIONS = {"sort", "topk", "argmax", "argmin", "max", "min", "kthvalue", "median"}

Choices = Mapping[int, torch.Tensor]
"""The indices to return in place of a selection's own, by the number of the selection."""


@dataclass
class Selection:
    """One call's keys and indices. Both have the axis `dim`, even if the call dropped it."""

    keys: torch.Tensor
    indices: torch.Tensor
    dim: int

    def gave(self, output: torch.Tensor) -> bool:
        """Return True if `output` is these indices, or the first few of each row of them."""
        first = self._first(output.numel())
        return first.numel() == output.numel() and first.reshape(-1).equal(self._flat(output))

    def tied_choice(self, output: torch.Tensor, rtol: float) -> torch.Tensor | None:
        """Return indices that start as `output` does, if it differs from ours only among ties."""
        is_rounded = self.keys.is_floating_point()  # Integers tie only if they are equal.
        keys = self.keys.double() if is_rounded else self.keys.long()
        keys, ours = keys.movedim(self.dim, -1), self.indices.movedim(self.dim, -1)
        theirs = self._flat(output).view(self._first(output.numel()).shape).movedim(self.dim, -1)
        length, count, taken = keys.shape[-1], ours.shape[-1], theirs.shape[-1]
        if theirs.min() < 0 or theirs.max() >= length:
            return None
        # Their picks come first, and the rest of ours follow in our order.
        places = torch.arange(taken + count, device=keys.device)
        ranks = torch.full_like(keys, taken + count, dtype=torch.int64)
        ranks.scatter_(-1, ours, places[taken:].expand_as(ours))
        ranks.scatter_(-1, theirs, places[:taken].expand_as(theirs))
        choice = ranks.argsort(-1)[..., :count]
        wanted, found = keys.gather(-1, ours), keys.gather(-1, choice)
        is_tied = (found == wanted) | (found.isnan() & wanted.isnan())
        if is_rounded:
            # A key near zero may be a sum that has cancelled, so it gets the other picks' size.
            sizes = wanted.abs().nan_to_num(0.0, 0.0, 0.0)
            room = rtol * sizes.maximum(sizes.median(-1, keepdim=True).values)
            is_tied |= (found - wanted).abs() <= room
        is_right = is_tied.all() and choice[..., :taken].equal(theirs)
        return choice.movedim(-1, self.dim) if is_right else None

    def _first(self, elements: int) -> torch.Tensor:
        count = self.indices.shape[self.dim]
        return self.indices.narrow(
            self.dim, 0, min(elements * count // self.indices.numel(), count)
        )

    def _flat(self, output: torch.Tensor) -> torch.Tensor:
        return output.reshape(-1).to(self.indices.device, torch.int64)


class Selections(ReferenceMode):
    """Record the selections that torch makes in a block, and replace those in `choices`."""

    def __init__(self, choices: Choices) -> None:
        super().__init__()
        self._choices = choices
        self.made: list[Selection] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, is_pair = func.overloadpacket.__name__, isinstance(result, tuple)
        if name not in _SELECTIONS or not (is_pair or name in ("argmax", "argmin")):
            return result
        keys, indices = args[0], result[1] if is_pair else result
        if not (keys.ndim and indices.numel()):
            return result
        parameters = func._schema.arguments
        given = dict(zip((x.name for x in parameters), args, strict=False)) | (kwargs or {})
        dim = given.get("dim", next(x.default_value for x in parameters if x.name == "dim"))
        keys, dim = (keys.reshape(-1), 0) if dim is None else (keys, dim % keys.ndim)
        shape = [-1 if axis == dim else size for axis, size in enumerate(keys.shape)]
        choice = self._choices.get(len(self.made), indices).reshape(shape)
        self.made.append(Selection(keys.clone(), choice.clone(), dim))
        if len(self.made) - 1 in self._choices:
            indices.copy_(choice.view_as(indices))
            if is_pair:
                result[0].copy_(keys.gather(dim, choice).view_as(indices))
        return result
