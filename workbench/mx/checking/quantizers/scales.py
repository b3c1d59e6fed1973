"""Which recipe a table of scales follows, or else its mistake."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from workbench.formats.blocks import BlockFormat
from workbench.formats.orders import SCALE_ORDERS
from workbench.formats.scales import FLOAT_RECIPES, RECIPES, SCALE_BIAS, SCALE_RULES
from workbench.mx.checking.diagnosis import Diagnosis
from workbench.mx.checking.quantizers.subject import DIVISION_ERROR, Subject, power_below, rounded
from workbench.mx.codec import float_scales_for

_LOGARITHM_ERROR = 2.0**-16
"""In a value whose float32 logarithm is rounded to a whole number."""
_LARGEST_GUARD = 2.0**-7
"""For the magnitude that a guard against zero puts in place of a block's. vLLM's is 2^-9."""
_FEWEST_SCALES = 3
"""So many different ones confirm a rule to which a guard is fitted."""
_FITTED_BLOCKS = 1 << 16


@dataclass(frozen=True)
class Rule:
    """From a block's largest magnitude, over the tensor scale, to its scale. It never falls."""

    name: str
    scale_for: Callable[[torch.Tensor], torch.Tensor]
    is_power_of_two: bool = False
    divides: bool = True
    """If not, it is exact where a magnitude lies right on one of its steps."""
    dtype: torch.dtype = torch.float32
    """That in which a float scale is kept."""
    remark: str = ""

    def allows(self, scales: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        if not self.is_power_of_two:
            factors = 1 - DIVISION_ERROR, 1 + DIVISION_ERROR
            low, high = ((self.scale_for(amax * by) * by).to(self.dtype) for by in factors)
            return (low <= scales) & (scales <= high) & scales.isfinite()
        error = amax * _LOGARITHM_ERROR
        if not self.divides:
            error = error.where(amax.bfloat16() != amax, 0)
        return (scales == self.stored(amax - error)) | (scales == self.stored(amax + error))

    def stored(self, amax: torch.Tensor) -> torch.Tensor:
        return self.scale_for(amax).to(self.dtype).double()


class Finding(NamedTuple):
    rules: list[Rule]
    """Those that give every scale, or else the one that gives most."""
    wrong: torch.Tensor
    mistake: Diagnosis | None = None


def judge_scales(subject: Subject, wanted: str | None) -> Finding:
    scales, amax, rules = subject.scales, subject.amax / subject.gain, _rules(subject)
    judged = subject.is_judged(amax)
    misses = [judged & ~rule.allows(scales, amax) for rule in rules]
    fitting = [rule for rule, missed in zip(rules, misses, strict=True) if not missed.any()]
    named = [rule for rule in fitting if wanted in (None, rule.name)]
    fitting = fitting or _with_guards(subject, rules, scales[judged], amax[judged])
    if fitting and (named or wanted is None):
        # Zero and tiny blocks fail no rule, but they tell some apart.
        best = [rule for rule in named or fitting if rule.dtype == (named or fitting)[0].dtype]
        matches = [int((rule.stored(amax) == scales)[~judged].sum()) for rule in best]
        best = [rule for rule, count in zip(best, matches, strict=True) if count == max(matches)]
        return Finding(best, torch.zeros_like(judged))

    chosen = [at for at, rule in enumerate(rules) if wanted in (None, rule.name)]
    nearest = min(chosen, key=lambda at: int(misses[at].sum()))
    if fitting:
        detail = f'the scales follow "{fitting[0].name}"{fitting[0].remark}, not "{wanted}"'
        return Finding([rules[nearest]], misses[nearest], Diagnosis("other_recipe", detail))
    found = (each for each, is_so in _mistakes(subject, rules, amax) if is_so())
    return Finding([rules[nearest]], misses[nearest], next(found, None))


def tensor_scale_mistake(subject: Subject) -> Diagnosis | None:
    """Any tensor scale will do, such as a calibrated one, that leaves most blocks their scale."""
    byte, amax, top = subject.format.scale.element, subject.amax, subject.format.element.largest
    if byte is None or not (counts := amax.isfinite() & (amax > 0)).any():
        return None
    usual = amax[counts].max() / (top * byte.largest)
    counts &= subject.is_judged(amax / usual)
    fits = subject.is_judged(amax / subject.gain) & (
        amax / subject.gain < 1.25 * top * byte.largest
    )
    lost, gain = int((counts & ~fits).sum()), float(subject.gain.flatten()[0])
    if lost and 0.5 < gain * usual < 2 and not 0.25 < gain / usual < 4:
        detail = f"the tensor scale is {gain:.6g}, the reciprocal of {1 / gain:.6g}; it multiplies"
        return Diagnosis("tensor_scale_inverted", detail)
    if 2 * lost > counts.sum():
        detail = (
            f"under the tensor scale {gain:.6g}, the scales of {lost:,} blocks leave the range of "
            f"{byte.name}; the largest magnitude asks for {usual:.6g}"
        )
        return Diagnosis("tensor_scale_range", detail)
    return None


def _rules(subject: Subject) -> list[Rule]:
    format, element = subject.format, subject.format.element
    if format.has_tensor_scale:
        return [Rule(name, partial(_small_float, format, name)) for name in RECIPES]
    if not format.has_float_scales:
        return [
            Rule(name, partial(_power_of_two, format, name), True, divides=name == "rceil")
            for name in SCALE_RULES
        ]
    # Recipes that differ only for another element count once.
    forms = {
        (x.least_amax, x.is_power_of_two, x.largest(element)): name
        for name, x in reversed(FLOAT_RECIPES.items())
    }
    rules = [
        Rule(
            name, partial(float_scales_for, element=element, recipe=recipe), recipe.is_power_of_two
        )
        for name, recipe in FLOAT_RECIPES.items()
        if name in forms.values()
    ]
    finite = subject.scales.nan_to_num(0, 0, 0)
    return rules + [
        replace(rule, dtype=dtype, remark=f" in {str(dtype).removeprefix('torch.')}")
        for dtype in (torch.bfloat16, torch.float16)
        for rule in rules
        if not rule.is_power_of_two and finite.any() and (finite.to(dtype) == finite).all()
    ]


def _power_of_two(format: BlockFormat, name: str, amax: torch.Tensor) -> torch.Tensor:
    rule, power = SCALE_RULES[name], power_below(amax)
    limit = rule.limit(format.element) * power
    doubles = amax >= limit if rule.inclusive else amax > limit
    scales = power * (1 + doubles) * 0.5**format.element.max_exponent
    return scales.clamp(2.0**-SCALE_BIAS, 2.0**SCALE_BIAS)


def _small_float(format: BlockFormat, name: str, amax: torch.Tensor) -> torch.Tensor:
    recipe, byte = RECIPES[name], format.scale.element
    assert byte is not None
    scales = (amax / format.element.largest).clamp(recipe.least_scale, byte.largest)
    return rounded(scales, byte).masked_fill(amax == 0, recipe.zero_block_scale)


def _with_guards(
    subject: Subject, rules: list[Rule], scales: torch.Tensor, amax: torch.Tensor
) -> list[Rule]:
    """Kernels keep a scale from 0 by their own floor or addend. The least block shows it."""
    if subject.format.has_tensor_scale or len(scales.unique()) < _FEWEST_SCALES:
        return []
    top, at = subject.format.element.largest, int(amax.argmin())
    least, guarded = float(scales[at]), []
    for rule in rules:
        excess = least - float(rule.scale_for(amax[at]))
        if excess > 0 and least * top <= _LARGEST_GUARD:
            floored = partial(_guarded, rule, least, 0.0)
            guarded.append(
                replace(rule, scale_for=floored, remark=f"{rule.remark}, but at least {least:.3g}")
            )
        if 0 < excess * top <= _LARGEST_GUARD and not rule.is_power_of_two:
            raised = partial(_guarded, rule, 0.0, excess)
            guarded.append(
                replace(rule, scale_for=raised, remark=f"{rule.remark}, plus {excess:.3g}")
            )
    return [rule for rule in guarded if rule.allows(scales, amax).all()][:1]


def _guarded(rule: Rule, floor: float, addend: float, amax: torch.Tensor) -> torch.Tensor:
    return rule.scale_for(amax).clamp(min=floor) + addend


def _mistakes(
    subject: Subject, rules: list[Rule], amax: torch.Tensor
) -> Iterator[tuple[Diagnosis, Callable[[], bool]]]:
    """Each with the test of whether it gives every scale."""
    format, scales, gain = subject.format, subject.scales, subject.gain
    top, judged = format.element.largest, _unguarded(subject, amax)

    def fits(
        table: torch.Tensor = scales, sizes: torch.Tensor = amax, among: list[Rule] = rules
    ) -> bool:
        counts = _unguarded(subject, sizes)
        table, sizes = table[counts], sizes[counts]
        return bool(len(table)) and any(rule.allows(table, sizes).all() for rule in among)

    if format.has_tensor_scale:
        detail = "the quantizer was given the reciprocal of the tensor scale, which multiplies here"
        inverted = subject.amax * gain
        yield (
            Diagnosis("tensor_scale_inverted", detail),
            lambda: fits(sizes=inverted) or _are_all_least(subject, inverted),
        )
        detail = "the block scales were chosen without the tensor scale"
        yield Diagnosis("tensor_scale_ignored", detail), partial(fits, sizes=subject.amax)
    if byte := format.scale.element:
        down = [Rule("", lambda a: rounded(a / top, byte, torch.trunc).clamp(max=byte.largest))]
        detail = f"amax / {top:g} is truncated to {byte.name}, not rounded, which clips elements"
        yield Diagnosis("scale_rounded_down", detail), partial(fits, among=down)
    else:
        for word, factor in (("floor", 1), ("round", math.sqrt(2))):
            down = [Rule("", partial(lambda by, a: power_below(a * by / top), factor), True)]
            detail = (
                f"the scale is 2^{word}(log2(amax / {top:g})), which clips the largest elements"
            )
            yield Diagnosis("scale_rounded_down", detail), partial(fits, among=down)
    sizes, table = amax[judged][:_FITTED_BLOCKS], scales[judged][:_FITTED_BLOCKS]
    for rule in rules:
        if power := float((table / rule.stored(sizes)).log2().median().round().nan_to_num(0, 0, 0)):
            detail = f'every scale is 2^{power:g} times that of "{rule.name}"'
            yield (
                Diagnosis("scale_exponent", detail),
                partial(fits, scales * 0.5**power, amax, [rule]),
            )
    if not format.has_tensor_scale:
        detail = "the stored scales are the reciprocals; a scale multiplies its elements"
        yield Diagnosis("scales_inverted", detail), partial(fits, 1 / scales)

    for detail, sources in _table_orders(scales):
        yield Diagnosis("scale_layout", detail), partial(fits, sizes=amax.flatten(-2)[..., sources])
    if (
        scales.ndim > 1
        and (across := subject.largest(subject.x.abs().mT) / gain).numel() == scales.numel()
    ):
        detail = "the blocks run down the columns; they should run along the last axis, K"
        for each in (across, across.mT):
            yield Diagnosis("wrong_axis", detail), partial(fits, sizes=each.reshape(scales.shape))
    detail = "the scale comes from a block's largest value, not from its largest magnitude"
    yield Diagnosis("signed_maximum", detail), lambda: fits(sizes=subject.largest(subject.x) / gain)
    if format.has_float_scales and 0 < (taken := float((sizes / table).median())) < math.inf:
        detail = (
            f"the scale is amax / {taken:.6g}, but the largest {format.element.name} is {top:g}"
        )
        yield (
            Diagnosis("scale_maximum", detail),
            lambda: _are_close(scales[judged] * taken, amax[judged]),
        )


def _unguarded(subject: Subject, amax: torch.Tensor) -> torch.Tensor:
    """The blocks that no guard against zero has changed, or else all that are judged."""
    judged = subject.is_judged(amax)
    large = judged & (amax > _LARGEST_GUARD)
    return large if large.any() else judged


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=2 * DIVISION_ERROR, atol=0)


def _are_all_least(subject: Subject, amax: torch.Tensor) -> bool:
    """Whether such magnitudes are all tiny, and the scales are those of tiny blocks."""
    least = max(recipe.least_scale for recipe in RECIPES.values())
    is_least = (subject.scales <= least) | (amax == 0)
    return bool(is_least.all() and not subject.is_judged(amax).any())


def _table_orders(table: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """For each stored scale, the block that it belongs to."""
    if table.ndim < 2:
        return
    rows, cols = table.shape[-2:]
    numbers = torch.arange(rows * cols).reshape(rows, cols)
    yield "the table of scales is stored by columns", numbers.T.reshape(rows, cols)
    for name, order in SCALE_ORDERS.items():
        if order.padded(rows, cols) == (rows, cols):
            detail = f"the scales are in the {name} order; if that is meant, unswizzle them first"
            yield detail, order.sources(rows, cols).reshape(rows, cols)
