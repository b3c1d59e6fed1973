"""Write the code that makes an input. A trial runs that code, and a failure's test shows it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from workbench.experiment.operands import Arguments
from workbench.fuzzing.changes import GRADIENT, Changes, Edit, Resize
from workbench.fuzzing.distributions import Drawn, Indices, fit
from workbench.fuzzing.example import Axis, Example, Shapes

_LEAST_ROOM = 2**21  # An input may have this many elements, or several times the example's.
_GROWTH = 8
_MOST_REAL_INDICES = 2**24


@dataclass(frozen=True)
class Recipe:
    lines: tuple[str, ...]
    """Once torch is seeded, they assign each array and each integer."""
    shapes: Shapes
    gradient: str | None = None
    """This line rearranges `gradient`, which is on its way back into the function."""
    dtype: torch.dtype | None = None
    """The floats have been converted to this."""
    is_huge: bool = False
    has_views: bool = False
    unedited: "Recipe | None" = None
    """The reference must give the same result for this."""

    def make(self, example: Example, seed: int) -> Arguments:
        names: dict[str, Any] = {"torch": torch, **example.constants}
        names |= {own_values(name): x.values for name, x in example.operands.items()}
        torch.default_generator.manual_seed(seed)
        exec("\n".join(self.lines), names)
        return example.arguments(names)


def own_values(name: str) -> str:
    """The variable that holds the example's values of an array."""
    return f"example_{name}"


@dataclass
class Writer:
    example: Example
    kept: frozenset[str] = frozenset()
    """These arrays take their values from the example, since the function relies on them."""
    bounds: dict[str, Axis] = field(default_factory=dict)
    """The indices in these arrays grow with an axis."""

    def __post_init__(self) -> None:
        self.fits = {name: fit(x.values) for name, x in self.example.operands.items()}

    def shapes(self, changes: Changes) -> Shapes:
        example = self.example
        sizes = {name: list(shape) for name, shape in example.shapes.items()}
        for change in (change for change in changes if isinstance(change, Resize)):
            for tie in change.subject.ties:
                sizes[tie.axis.name][tie.axis.number or 0] = tie.size(change.size)
        for name, value in example.integers.items():  # It may count an array's elements.
            for array in example.operands:
                before = example.shapes[array]
                if value == math.prod(before) > max(before, default=1):
                    sizes[name] = [math.prod(sizes[array])]
                    break
        return {name: tuple(shape) for name, shape in sizes.items()}

    def recipe(self, changes: Changes, *, on_gpu: bool | None = None) -> Recipe | None:
        """Return None if there is no such input, or it is too large.

        Each array is placed as in the example, unless `on_gpu` places them all.
        """
        shapes, edits = self.shapes(changes), [x for x in changes if isinstance(x, Edit)]
        is_huge = any(isinstance(x, Resize) and x.is_huge for x in changes)
        room = max(_LEAST_ROOM, _GROWTH * self._elements(self.example.shapes))
        if self._elements(shapes) > room and not is_huge:
            return None
        lines = [f"{name} = {shapes[name][0]}" for name in self.example.integers]
        for name, operand in self.example.operands.items():
            own = [edit for edit in edits if name in edit.names]
            made = self._blank(name, shapes) if is_huge else self._values(name, shapes, changes)
            if made is None:
                return None
            dtype = next((x.dtype for x in own if x.dtype), operand.values.dtype)
            is_so = dtype == (
                torch.int64 if isinstance(self.fits[name], Indices) else torch.float32
            )
            made += f".to({dtype})" * (not is_so or name in self.kept)
            made += ".cuda()" * (operand.is_on_gpu if on_gpu is None else on_gpu) * (not is_huge)
            lines += [f"{name} = {made}", *self._edited(name, shapes, own)]
            lines += [f"{name}.requires_grad_()"] * operand.requires_grad
            lines += [f"{name} = {name}.numpy()"] * operand.is_numpy
        heeded = tuple(x for x in changes if not (isinstance(x, Edit) and x.is_ignored))
        return Recipe(
            tuple(lines),
            shapes,
            next((x.code.format(x="gradient") for x in edits if GRADIENT in x.names), None),
            next((x.dtype for x in edits if x.dtype and x.dtype.is_floating_point), None),
            is_huge,
            any(edit.kind == "layout" for edit in edits),
            None if heeded == changes else self.recipe(heeded, on_gpu=on_gpu),
        )

    def with_larger_indices(self, name: str, factor: int) -> "Writer":
        writer, indices = replace(self), self.fits[name]
        assert isinstance(indices, Indices)
        writer.fits[name] = Indices("constant", 0, (indices.high + 1) * factor - 1)
        return writer

    def _elements(self, shapes: Shapes) -> int:
        return sum(math.prod(shapes[name]) for name in self.example.operands)

    def _values(self, name: str, shapes: Shapes, changes: Changes) -> str | None:
        shape, drawn = shapes[name], self.fits[name]
        if name not in self.kept:
            if isinstance(drawn, Drawn):
                return drawn.at(shape)
            return drawn.at(shape, self._highest(name, shapes))
        # Arrays that are resized together pick the same rows, and so stay in step.
        resized = (tie.axis for x in changes if isinstance(x, Resize) for tie in x.subject.ties)
        code = f"{own_values(name)}.clone()"
        for axis in dict.fromkeys(x for x in resized if x.name == name):
            picks = f"torch.arange({axis.size(shapes)}) * 2 // 3 % {axis.size(self.example.shapes)}"
            code += f".index_select({axis.number}, {picks})"
        return code

    def _blank(self, name: str, shapes: Shapes) -> str:
        """An offset may overflow only for a large index, so those are real."""
        shape, drawn = shapes[name], self.fits[name]
        if isinstance(drawn, Indices) and math.prod(shape) <= _MOST_REAL_INDICES:
            high = self._highest(name, shapes)
            if drawn.kind == "offsets":
                return f"torch.arange({shape[0]}).mul({high}).floor_divide({shape[0] - 1})"
            return f"torch.full({shape}, {high})"
        dtype = self.example.operands[name].values.dtype
        return f"torch.empty({shape}, dtype={dtype}, device='meta')"

    def _highest(self, name: str, shapes: Shapes) -> int:
        """Any axis that was long enough may be the one that bounds them, so they fit in each."""
        indices, before = self.fits[name], self.example.shapes
        high = highest = int(indices.high)
        if bound := self.bounds.get(name):
            is_length = high == bound.size(before)  # An index stays under its axis's size.
            highest = (high + (not is_length)) * bound.size(shapes) // bound.size(before)
            highest = max(highest - (not is_length), min(bound.size(shapes) - 1, 0))
        for axis in self.example.axes:
            if axis.size(shapes) < axis.size(before) >= high and (bound is None or axis == bound):
                highest = min(highest, axis.size(shapes) - (axis.size(before) > high))
        return highest

    def _edited(self, name: str, shapes: Shapes, edits: list[Edit]) -> list[str]:
        shape, order = shapes[name], self.example.operands[name].order
        high = self._highest(name, shapes) if isinstance(self.fits[name], Indices) else None
        fields: Mapping[str, object] = {"x": name, "half": (shape or (0,))[-1] // 2, "high": high}
        lines = {
            kind: [edit.code.format(**fields) for edit in edits if edit.kind == kind]
            for kind in ("values", "layout")
        }
        if order != tuple(sorted(order)) and not lines["layout"]:
            back = tuple(map(order.index, sorted(order)))
            lines["layout"] = [f"{name} = {name}.permute({order}).contiguous().permute({back})"]
        return lines["values"] + lines["layout"]
