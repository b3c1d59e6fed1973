"""The ways in which an input can differ from the example. Each is a line of code with its words."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from workbench.fuzzing.distributions import Drawn, Indices
from workbench.fuzzing.example import Axis, Example

KINDS = ("shape", "layout", "values", "dtype")
GRADIENT = "the output's gradient"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INDICES = (torch.int32, torch.int64)


class Tie(NamedTuple):
    """An axis whose size is the dimension's divided by `divisor`, rounded up, plus `offset`."""

    axis: Axis
    divisor: int = 1
    offset: int = 0

    def size(self, leading: int) -> int:
        return -(-leading // self.divisor) + self.offset


@dataclass(frozen=True)
class Dimension:
    """Axes that change together. The first one has the dimension's own size."""

    ties: tuple[Tie, ...]
    size: int
    step: int = 1
    """The reference takes only multiples of this."""

    @property
    def axis(self) -> Axis:
        return self.ties[0].axis


@dataclass(frozen=True)
class Resize:
    subject: Dimension
    size: int
    is_huge: bool = False
    """Whether the arrays are too large to make, so that only their offsets are checked."""
    kind = "shape"

    def __str__(self) -> str:
        groups: dict[int, list[str]] = {}
        for tie in self.subject.ties:
            groups.setdefault(tie.size(self.size), []).append(str(tie.axis))
        sizes = ", ".join(f"{' = '.join(axes)} = {size}" for size, axes in groups.items())
        return sizes + " (offsets only)" * self.is_huge


@dataclass(frozen=True)
class Edit:
    """A change to the layout, the values or the dtype of some arrays."""

    kind: str
    names: tuple[str, ...]
    words: str
    code: str
    """It edits `{x}`, whose last axis has `{n}` elements, and `{half}` in its first half."""
    rank: int = 0
    """Edits of a lower rank find more faults, and are tried first."""
    family: str = ""
    """Failures under the edits of one family count as having one cause."""
    dtype: torch.dtype | None = None
    is_ignored: bool = False
    """Whether the input is allowed only if the edit makes no difference to the reference."""

    @property
    def subject(self) -> tuple[object, ...]:
        return (self.kind, *self.names) if self.kind == "layout" else (self.kind, self.family)

    def __str__(self) -> str:
        return (
            f"{' and '.join(self.names)} {self.words}"
            if len(self.names) == 1
            else (f"each of {', '.join(self.names)} {self.words}")
        )


Change = Resize | Edit
Changes = tuple[Change, ...]


def combined(changes: Changes, *more: Change) -> Changes:
    """A later change takes the place of an earlier one of the same subject."""
    by_subject = {change.subject: change for change in (*changes, *more)}
    return tuple(sorted(by_subject.values(), key=lambda change: KINDS.index(change.kind)))


def describe(changes: Changes) -> str:
    return "; ".join(map(str, changes))


_SLICED = "{x} = torch.cat([{x}, {x}], -1)[..., :{x}.shape[-1]]"
_SLICED_INSIDE = "{x} = torch.cat([{x}, {x}], 1)[:, :{x}.shape[1]]"
_SWAPPED = "{x} = {x}.transpose(%d, %d).contiguous().transpose(%d, %d)"
_SHIFTED = "{x} = torch.cat([{x}.new_zeros(1), {x}.flatten()])[1:].view({x}.shape)"
_LAYOUTS = (  # The least number of axes, the rank, the family, the words and the code.
    (2, 0, "rows", "is sliced from wider rows", _SLICED),
    (2, 1, "inner", "is transposed", "{x} = {x}.mT.contiguous().mT"),
    (1, 2, "inner", "has a last stride of 2", "{x} = torch.stack([{x}, {x}], -1)[..., 0]"),
    (3, 2, "rows", "is sliced along axis 1", _SLICED_INSIDE),
    (3, 3, "rows", "has its axes 0 and 1 swapped in memory", _SWAPPED % (0, 1, 0, 1)),
    (4, 2, "rows", "has its axes 1 and 2 swapped in memory", _SWAPPED % (1, 2, 1, 2)),
    (1, 3, "expanded", "has a first stride of 0", "{x} = {x}[:1].expand({x}.shape)"),
    (1, 4, "start", "starts off a multiple of 16 bytes", _SHIFTED),
)
_SCALINGS = (  # These are made of all the floats at once, too.
    (0, "large", "is 3 times larger", "{x} = {x} * 3"),
    (1, "large", "is 100 times larger", "{x} = {x} * 100"),
    (3, "large", "is 100,000 times larger", "{x} = {x} * 1e5"),
    (3, "small", "is 1,000 times smaller", "{x} = {x} / 1000"),
    (1, "zeros", "is all zeros", "{x} = {x} * 0"),
)
_SHIFTS = (
    (2, "large", "has a mean of 100", "{x} = {x} + 100"),
    (2, "large", "has a mean of -100", "{x} = {x} - 100"),
    (2, "ties", "is whole numbers, with ties", "{x} = {x}.round()"),
)
_MASKS = (
    (2, "masked", "is -inf in the first half of each row", "{x}[..., :{half}] = -torch.inf"),
    (3, "masked", "is -inf in the second half of each row", "{x}[..., {half}:] = -torch.inf"),
    (3, "masked", "is -inf in all of {x}[0]", "{x}[:1] = -torch.inf"),
)


def layouts(
    example: Example, written: Collection[str], fits: Mapping[str, object], gradient_axes: int
) -> Iterator[Edit]:
    """An array that is written, or holds distinct integers, cannot repeat an element."""
    arrays = {name: x.values.ndim for name, x in example.operands.items()} | {
        GRADIENT: gradient_axes
    }
    for name, axes in arrays.items():
        fit = fits.get(name)
        may_repeat = name not in written and not (isinstance(fit, Indices) and fit.kind != "any")
        for least, rank, family, words, code in _LAYOUTS:
            if axes >= least and (may_repeat or family != "expanded"):
                yield Edit("layout", (name,), words, code, rank, family)


def values(example: Example, fits: Mapping[str, Drawn | Indices]) -> Iterator[Edit]:
    """`fits` has the arrays whose values may change."""
    floats = []
    for name, fit in fits.items():
        tensor = example.operands[name].values
        if tensor.is_floating_point() and tensor.itemsize > 1:
            floats.append(name)
        for rank, family, words, code in _value_rows(tensor, fit):
            yield Edit("values", (name,), words.format(x=name), code, rank + 1, family)
        if tensor.is_floating_point() and tensor.ndim > 1:
            yield from _ignored_parts(name, tensor.shape)
    for rank, family, words, code in _SCALINGS if len(floats) > 1 else ():
        yield Edit("values", tuple(floats), words, code, rank, family)


def redrawn(name: str, fit: Drawn) -> Edit:
    code = f"{{x}} = {fit.code.format('{x}.shape')}.to({{x}})"
    return Edit("values", (name,), "has other values like the example's", code, 0, "redrawn")


def _value_rows(tensor: torch.Tensor, fit: Drawn | Indices) -> Iterator[tuple[int, str, str, str]]:
    if isinstance(fit, Indices):
        if fit.kind == "any":
            yield 1, "least", f"is all {fit.low}", f"{{x}}.fill_({fit.low})"
            yield 1, "greatest", "is all at its greatest", "{x}.fill_({high})"
        if fit.marked_share:
            yield 1, "marked", f"is all {fit.mark}", f"{{x}}.fill_({fit.mark})"
    elif not tensor.is_floating_point():
        for end in () if tensor.is_complex() else (int(fit.low), int(fit.high)):
            yield 1, "ends", f"is all {end}", f"{{x}}.fill_({end})"
        if tensor.dtype == torch.bool and tensor.ndim > 1:
            yield 0, "masked", "has a row that is all False", "{x}[..., :1, :] = False"
    elif tensor.itemsize > 1:
        yield from _SCALINGS
        if fit.low < 0 < fit.high:
            yield from _SHIFTS + (_MASKS if tensor.ndim else ())
        elif fit.low == fit.high:
            yield -1, "varied", "is not constant", "{x} = {x} + torch.rand({x}.shape).to({x})"
        elif fit.low >= 0:
            yield 0, "negative", "is negative", "{x} = -{x}"


def _ignored_parts(name: str, shape: torch.Size) -> Iterator[Edit]:
    """Try the end of each axis, in all of a batch or in one entry, as in a cache's unused tail."""
    firsts = [":", *map(str, range(min(shape[0], 4)))]
    places = [[first, *":" * axis, "-1:"] for axis in range(len(shape) - 1) for first in firsts]
    for place in [["-1:"], [":1"], *places]:
        part = f"[{', '.join(place)}]"
        words = f"is NaN in {name}{part}, which the reference ignores"
        yield Edit("values", (name,), words, f"{{x}}{part} = torch.nan", 2, "NaN", None, True)


def dtypes(example: Example) -> Iterator[Edit]:
    """Arrays of one dtype all change it, or none. Beside 16-bit floats, f32 is taken as meant."""
    present = {x.values.dtype for x in example.operands.values()}
    has_numpy = any(x.is_numpy for x in example.operands.values())
    narrowest = [each for each in (torch.float64, *_FLOATS) if each in present][-1:]
    pairs = [*itertools.product(narrowest, _FLOATS), *itertools.permutations(_INDICES)]
    for old, new in pairs:
        names = tuple(name for name, x in example.operands.items() if x.values.dtype == old)
        is_free = names and old not in example.fixed_dtypes
        if is_free and old != new and not (has_numpy and new == torch.bfloat16):
            words, family = f"is {str(new).removeprefix('torch.')}", str(old)
            yield Edit("dtype", names, words, "", 2, family, new)
