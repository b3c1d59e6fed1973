"""Whether each element is the nearest under the quantizer's own scale, or else its mistake."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from workbench.formats.blocks import FORMATS
from workbench.formats.elements import BF16, F16, INT8, ElementFormat
from workbench.formats.scales import FLOAT_RECIPES
from workbench.mx.checking.diagnosis import Diagnosis
from workbench.mx.checking.quantizers.subject import (
    DIVISION_ERROR,
    Rounding,
    Subject,
    decoded,
    last_place,
    power_below,
    rounded,
)

_SCREENED = 1 << 12
_GGUF_BLOCK = 32


@dataclass(frozen=True)
class Casts:
    """Flat: what went into each cast, and what came out."""

    element: ElementFormat
    ratios: torch.Tensor
    """x over its scale."""
    errors: torch.Tensor
    """How far off, relatively, a ratio may be. Dividing by a power of two is exact."""
    found: torch.Tensor
    rounding: Rounding = torch.round
    before: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    """What happens to a ratio on its way to the cast."""
    is_static: bool = False
    """Scales that were given do not show the recipe, and so not where it saturates."""

    def part(self, index: torch.Tensor) -> "Casts":
        return replace(
            self, ratios=self.ratios[index], errors=self.errors[index], found=self.found[index]
        )

    def result(self, leeway: int = 0) -> torch.Tensor:
        """The one nearest to zero at -1, and the farthest at 1."""
        element, top = self.element, self.element.largest
        if leeway < 0 and self.is_static:
            top = min(recipe.largest(element) for recipe in FLOAT_RECIPES.values())
        values = rounded(
            self.before(self.ratios * (1 + leeway * self.errors)), element, self.rounding
        )
        return values.clamp(-top - (element == INT8 and leeway > 0), top)

    def are_right(self) -> torch.Tensor:
        inner, outer = self.result(-1), self.result(1)
        return (inner.minimum(outer) <= self.found) & (self.found <= inner.maximum(outer))

    def overflow(self) -> torch.Tensor:
        return rounded(self.ratios, self.element).abs() > self.element.largest


class Finding(NamedTuple):
    errors: torch.Tensor
    """0 for a right element. A wrong one has 1, plus the last places by which it is off."""
    wanted: torch.Tensor
    mistakes: list[Diagnosis]
    has_ties: bool


def judge_elements(subject: Subject, may_divide_narrowly: bool, is_static: bool) -> Finding:
    divisors, element = subject.scales * subject.gain, subject.format.element
    is_usable = (
        subject.is_judged(subject.amax / subject.gain) & divisors.isfinite() & (divisors > 0)
    )
    judged, ratios = subject.spread(is_usable), subject.x / subject.spread(divisors)
    leeway = subject.spread((power_below(divisors) != divisors).double() * DIVISION_ERROR)
    casts = Casts(element, ratios[judged], leeway[judged], subject.elements[judged])
    casts = replace(casts, is_static=is_static)
    right = casts.are_right()
    if may_divide_narrowly:
        right |= replace(casts, before=lambda each: each.to(subject.dtype).double()).are_right()

    wanted, step = casts.result(), last_place(casts.ratios, element)
    misses = (1 + (casts.found - wanted).abs() / step).nan_to_num(math.inf, math.inf)
    errors, nearest = torch.zeros(ratios.shape, dtype=torch.float32), torch.zeros_like(ratios)
    errors[judged], nearest[judged] = misses.clamp(min=1.5).masked_fill(right, 0).float(), wanted
    is_tie = ((casts.ratios / step) % 1 == 0.5) & (casts.errors == 0)
    mistakes = [] if right.all() else _diagnosed(subject, casts, ~right, judged)
    return Finding(errors, nearest, mistakes, bool(is_tie.any()))


def _diagnosed(
    subject: Subject, casts: Casts, wrong: torch.Tensor, judged: torch.Tensor
) -> list[Diagnosis]:
    overflow, top = casts.overflow(), casts.element.largest
    unsaturated = Diagnosis("no_saturation", f"a value past {top:g} does not become {top:g}")
    if not (wrong & ~overflow).any():
        return [unsaturated]
    screen = (wrong & ~overflow).nonzero().flatten()[:_SCREENED]
    for mistake, suspect in _suspects(subject, casts, screen, judged):
        if suspect.part(screen).are_right().all():
            still_wrong = ~suspect.are_right()
            if mistake.cause.startswith("ties"):  # It may hold in only some binades.
                still_wrong &= wrong
            if not (still_wrong & ~suspect.overflow()).any():
                return [mistake, unsaturated] if still_wrong.any() else [mistake]
    some = casts.part(~overflow)
    below, above = (replace(some, rounding=each).result() for each in (torch.floor, torch.ceil))
    if ((some.found == below) | (some.found == above) | some.are_right()).all():
        detail = "some values go to the farther of their two neighbours, as in stochastic rounding"
        return [Diagnosis("not_nearest", detail)]
    return []


def _through(half: ElementFormat, rounding: Rounding, ratios: torch.Tensor) -> torch.Tensor:
    return rounded(ratios.float().double(), half, rounding)


def _suspects(
    subject: Subject, casts: Casts, screen: torch.Tensor, judged: torch.Tensor
) -> Iterator[tuple[Diagnosis, Casts]]:
    format, element, codes = subject.format, subject.format.element, subject.codes
    roundings: list[tuple[str, str, Rounding]] = [
        ("ties_away", "ties are rounded away from zero", lambda v: (v + 0.5 * v.sign()).trunc()),
        ("ties_away", "ties are rounded upward", lambda v: (v + 0.5).floor()),
        (
            "ties_toward_zero",
            "ties are rounded toward zero",
            lambda v: (v.abs() - 0.5).ceil() * v.sign(),
        ),
        ("truncation", "values are cut toward zero", torch.trunc),
        ("truncation", "values are rounded down", torch.floor),
    ]
    for cause, detail, rounding in roundings:
        yield (
            Diagnosis(cause, f"{detail}, not to the nearest even"),
            replace(casts, rounding=rounding),
        )
    if 0 < (reach := float(casts.found.abs().max())) < element.largest:
        detail = (
            f"values saturate at {reach:g}, but the largest {element.name} is {element.largest:g}"
        )
        clipped = replace(casts, ratios=casts.ratios.clamp(-reach, reach))
        yield Diagnosis("early_saturation", detail), clipped
    least = 2.0**element.min_exponent
    for limit in (least, least * (1 - 0.5 ** (element.mantissa_bits + 1))):
        flushed = replace(casts, ratios=casts.ratios * (casts.ratios.abs() >= limit))
        yield Diagnosis("subnormals_flushed", f"values under {least:g} become 0"), flushed
    for half, rounding in ((F16, torch.round), (BF16, torch.round), (F16, torch.trunc)):
        detail = f"x / scale goes through {half.dtype_name} on its way, and so is rounded twice"
        twice = replace(casts, before=partial(_through, half, rounding))
        yield Diagnosis("rounded_twice", detail), twice

    if element.per_byte == 2:
        for run in dict.fromkeys((2, min(_GGUF_BLOCK, subject.quantized.block))):
            pairs = codes.unflatten(-1, (-1, run // 2, 2))
            order = (pairs.flip(-1) if run == 2 else pairs.mT).flatten(-3)
            detail = "the high nibble of each byte comes first; element 2i is the low one"
            if run > 2:
                detail = f"byte j of a block holds elements j and j + {run // 2}, as in GGUF"
            yield (
                Diagnosis("nibble_order", detail),
                replace(casts, found=decoded(order, element)[judged]),
            )
    for other in dict.fromkeys(each.element for each in FORMATS.values()):
        if other != element and other.bits == element.bits:
            detail = f"the elements are {other.name}, not {element.name}"
            suspect = replace(casts, element=other, found=decoded(codes, other)[judged])
            yield Diagnosis("element_format", detail), suspect

    def divided_by(table: torch.Tensor) -> Casts:
        ratios = (subject.x / subject.spread(table))[judged]
        return replace(casts, ratios=ratios, errors=torch.full_like(ratios, DIVISION_ERROR))

    some, scales, gain = casts.part(screen), subject.scales, subject.gain
    fitted = float((some.found / some.ratios).abs().log2().nanmedian().round().nan_to_num(0, 0, 0))
    for power in dict.fromkeys((fitted or 1, 1, -1)):
        detail = f"the stored scale is 2^{power:g} times the one by which x was divided"
        yield Diagnosis("scale_exponent", detail), divided_by(scales * gain * 0.5**power)
    detail = "x is multiplied by its scale, not divided"
    yield Diagnosis("scales_inverted", detail), divided_by(1 / (scales * gain))
    detail = "x is divided by its scale before that is rounded; divide by the stored one"
    yield Diagnosis("unrounded_scale", detail), divided_by(subject.amax / element.largest)
    if format.has_tensor_scale:
        detail = "x is multiplied by the tensor scale, not divided"
        yield Diagnosis("tensor_scale_inverted", detail), divided_by(scales / gain)
        detail = "x is not divided by the tensor scale"
        yield Diagnosis("tensor_scale_ignored", detail), divided_by(scales)
