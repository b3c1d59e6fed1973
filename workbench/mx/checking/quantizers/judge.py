"""`wb.mx.check_quantizer` says which recipe a quantizer follows, or else names its mistake."""

import math
from typing import Any

import numpy as np
import torch

from workbench.formats.blocks import FORMATS, Block, BlockFormat
from workbench.kernels.cpu.runtime import fork_safe
from workbench.mx.checking.diagnosis import Diagnosis
from workbench.mx.checking.quantizers.elements import Finding, judge_elements
from workbench.mx.checking.quantizers.scales import Rule, judge_scales, tensor_scale_mistake
from workbench.mx.checking.quantizers.subject import Subject, power_below
from workbench.mx.checking.report import QuantizerReport, counted, percent
from workbench.mx.codec import checked_rule
from workbench.mx.operands import as_operand
from workbench.mx.parts import as_narrow_tensor, is_wrapper, require_values
from workbench.mx.tensor import MXTensor
from workbench.tensors import as_tensor, float_name
from workbench.verdict import Flag, FlagKind

_GIVEN = "given"
_CHOSEN_WRONGLY = ("scale_exponent", "scale_rounded_down", "scale_maximum", "other_recipe")
_WRONG_BLOCK = 2.0
"""The error of each element of a block whose scale is wrong, or that is tiny and spoiled."""
_BLOCKS_WITH_ROOM_FOR_ZEROS = 16
_LOST_SHARE_WORTH_A_DOUBT = 0.25


@counted
@fork_safe
def check_quantizer(
    quantized: MXTensor | tuple[Any, ...],
    x: torch.Tensor | np.ndarray,
    *,
    scale_rule: str | None = None,
    format: str | BlockFormat | None = None,
    block: Block | None = None,
) -> QuantizerReport:
    """Judge `quantized`, which a quantizer made from `x`.

    It passes if its scales follow one of `quantize`'s recipes, and each element is the nearest
    under its scale. `scale_rule` asks for one recipe; "given" takes the scales as they are, as for
    a static quantizer. In place of an MXTensor it takes (data, scales), with NVFP4's tensor scale
    as a third; `format` and `block` are for those, where their dtypes and shapes do not tell.
    """
    tensor, values = _as_quantized(quantized, format, block), as_tensor("x", x).detach()
    float_name("x's dtype", values.dtype)
    require_values("x", values)
    if tensor.shape != values.shape:
        raise ValueError(
            f"quantized has shape {tuple(tensor.shape)}, but x has {tuple(values.shape)}; pass the "
            "values that it was made from, with K last, and cut off any padding."
        )
    if scale_rule not in (None, _GIVEN):
        checked_rule(tensor.format, scale_rule)
    # Only powers of two are worked with in float64.
    exact = values.cpu() if tensor.format.scale.name == "E8M0" else values.cpu().float()
    with torch.device("cpu"):
        return _judged(Subject(tensor.to("cpu"), exact.double(), values.dtype), scale_rule)


def _as_quantized(value: object, format: str | BlockFormat | None, block: Block | None) -> MXTensor:
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        data, scales, gain = value[0], value[1], value[2] if len(value) == 3 else None
        format = format or _format_of(as_narrow_tensor("data", data), scales)
        value = MXTensor(data, scales, block, format=format, tensor_scale=gain)
    value = as_operand("quantized", value) if is_wrapper(value) else value
    if not isinstance(value, MXTensor):
        raise TypeError(
            f"quantized is a {type(value).__name__}; pass an MXTensor or (data, scales)."
        )
    if value.scales is None:
        raise ValueError("quantized has no scales; give it those that the quantizer wrote.")
    return value


def _format_of(data: torch.Tensor, scales: Any) -> BlockFormat:
    """Plain bytes are taken for FP4 and E8M0."""
    kinds = [str(getattr(part, "dtype", "")).removeprefix("torch.") for part in (data, scales)]
    element = {"uint8": "float4_e2m1fn_x2"}.get(kinds[0], kinds[0])
    scale = {"uint8": "float8_e8m0fnu"}.get(kinds[1], kinds[1])
    scale = scale if scale.startswith("float8") else "float32"
    for format in FORMATS.values():
        if (format.element.dtype_name, format.scale.dtype_name) == (element, scale):
            return format
    raise TypeError(
        f"quantized has data of {kinds[0]} and scales of {kinds[1]}, which tell no format; pass "
        "format=."
    )


def _judged(subject: Subject, scale_rule: str | None) -> QuantizerReport:
    if not subject.x.numel():
        errors = torch.zeros(subject.x.shape, dtype=torch.float32)
        return QuantizerReport(True, None, "Passed: there are no elements.", 0.0, 0.0, None, errors)
    judged = subject.is_judged(subject.amax / subject.gain)
    rules: list[Rule]
    if scale_rule == _GIVEN:
        rules, mistake = [], None
        wrong_scales = judged & ~(subject.scales.isfinite() & (subject.scales > 0))
    else:
        rules, wrong_scales, mistake = judge_scales(subject, scale_rule)
    has_scales_right = not wrong_scales.any()
    # A quantizer that keeps float scales in x's 16 bits divides in them too.
    is_narrow = subject.format.has_float_scales and subject.dtype.itemsize == 2
    is_narrow = is_narrow and all(rule.dtype.itemsize == 2 for rule in rules)
    elements = judge_elements(
        subject,
        is_narrow and torch.equal(subject.scales.to(subject.dtype).double(), subject.scales),
        is_static=scale_rule == _GIVEN,
    )

    # A scale that is kept in 16 bits may underflow.
    small = (~judged | (subject.scales == 0) & ~wrong_scales) & subject.amax.isfinite()
    # Such a block may become zeros, or anything that is no farther from it.
    spoiled = subject.spread(small) & ~(
        (subject.values - subject.x).abs() <= subject.spread(subject.amax)
    )
    errors = elements.errors.maximum(subject.spread(wrong_scales * _WRONG_BLOCK).float())
    errors = errors.maximum(spoiled * _WRONG_BLOCK)
    errors.masked_fill_(spoiled & ~subject.values.isfinite(), math.inf)
    if out_of_range := tensor_scale_mistake(subject):
        errors = errors.maximum((subject.x != 0).float() * _WRONG_BLOCK)
    if not errors.any():
        return _passed(subject, rules, errors, elements.has_ties)

    named = [each for each in (out_of_range, mistake) if each]
    if not named or named[0].cause in _CHOSEN_WRONGLY:  # The others spoil the elements too.
        named += elements.mistakes
        if not named or not subject.values[spoiled].isfinite().all():
            named += _small_block_mistakes(subject, spoiled)
    if not has_scales_right and not (mistake or out_of_range):
        named.append(Diagnosis("unknown", "the scales follow no known recipe"))
    elif has_scales_right and elements.errors.any() and not (elements.mistakes or out_of_range):
        named.append(Diagnosis("unknown", "no usual mistake gives these elements"))
    worst = _first(errors == errors.max())
    if has_scales_right:
        example = _element_example(subject, elements, worst)
    else:
        example = _scale_example(subject, rules, _first(wrong_scales))
    return _failed(named, errors, worst, example, rules if has_scales_right else [])


def _failed(
    named: list[Diagnosis],
    errors: torch.Tensor,
    worst: tuple[int, ...],
    example: str,
    rules: list[Rule],
) -> QuantizerReport:
    causes, bad, count = [x.cause for x in named], int(errors.count_nonzero()), errors.numel()
    first, *others = (named[causes.index(cause)] for cause in dict.fromkeys(causes))
    message = f"{first.cause}: {first.detail}. " + "".join(f"Also, {x.detail}. " for x in others)
    message += f"{bad:,} of {count:,} elements ({percent(bad / count)}) are wrong. {example}"
    names, error = tuple(rule.name for rule in rules), float(errors[worst])
    return QuantizerReport(
        False, first.cause, message, error, bad / count, worst, errors, (), names
    )


def _small_block_mistakes(subject: Subject, spoiled: torch.Tensor) -> list[Diagnosis]:
    is_zero, found = subject.spread(subject.amax == 0), []
    kinds = ("zero_block", "zeros", is_zero), ("tiny_block", "tiny values", ~is_zero)
    for cause, kind, where in kinds:
        if len(values := subject.values[spoiled & where]):
            outcome = "far too large" if values.isfinite().all() else "NaN or inf"
            detail = f"a block of {kind} becomes {outcome}; give its scale a floor"
            found.append(Diagnosis(cause, detail))
    return found


def _element_example(subject: Subject, elements: Finding, at: tuple[int, ...]) -> str:
    nearest = f"; the nearest is {elements.wanted[at]:g}" if elements.errors[at] else ""
    return (
        f"At {list(at)}, {subject.x[at]:.9g} became {subject.elements[at]:g} under the scale "
        f"{subject.spread(subject.scales * subject.gain)[at]:.9g}{nearest}."
    )


def _scale_example(subject: Subject, rules: list[Rule], at: tuple[int, ...]) -> str:
    text = (
        f"Block {list(at)} has the largest magnitude {subject.amax[at]:.9g} and the scale "
        f"{subject.scales[at]:.9g}"
    )
    if not rules:
        return f"{text}."
    text += (
        f', where "{rules[0].name}" gives {rules[0].stored(subject.amax / subject.gain)[at]:.9g}.'
    )
    if subject.scales.numel() == 1:
        text += ' If the quantizer was given its scale, pass scale_rule="given".'
    return text


def _passed(
    subject: Subject, rules: list[Rule], errors: torch.Tensor, has_ties: bool
) -> QuantizerReport:
    names, amax = tuple(rule.name for rule in rules), subject.amax
    follows = f'the scales follow "{names[0]}"{rules[0].remark}, and ' if rules else ""
    message = (
        f"Passed: {follows}all {errors.numel():,} elements are the nearest under their scales."
    )
    if names[1:]:
        others = " and ".join(f'"{name}"' for name in names[1:])
        message += f" On these values, {others} would give the same."
    has_room = amax.numel() >= _BLOCKS_WITH_ROOM_FOR_ZEROS
    lacks = {
        "no ties": not has_ties and not (rules and rules[0].dtype.itemsize == 2),
        "no block of zeros": has_room and not (amax == 0).any(),
        'no block that tells "ceil" from an exponent that is one too high': "ceil" in names
        and not ((amax > 0) & (amax == power_below(amax))).any(),
    }
    doubts = []
    if missing := " and ".join(text for text, is_so in lacks.items() if is_so):
        text = f"These values have {missing}, so test on wb.mx.revealing_values too."
        doubts.append(Flag(FlagKind.CHECK_REMARK, text))
    counts = amax.isfinite() & (amax > 0)
    is_lost = counts & (subject.largest((subject.values - subject.x).abs()) > amax / 2)
    if not subject.is_judged(amax / subject.gain).any():
        text = "This proves little: every block is zero, tiny or not finite."
        doubts.append(Flag(FlagKind.WEAK_GATE, text))
    elif is_lost.sum() > _LOST_SHARE_WORTH_A_DOUBT * counts.sum():
        text = (
            f"This proves little: {int(is_lost.sum()):,} of {int(counts.sum()):,} blocks saturate "
            "or become zeros, since their scales do not suit these values."
        )
        doubts.append(Flag(FlagKind.WEAK_GATE, text))
    if lost := int((~amax.isfinite() & subject.largest(subject.values.abs()).isfinite()).sum()):
        text = f"{lost:,} blocks hold NaN or inf, and came out finite, which hides an overflow."
        doubts.append(Flag(FlagKind.CHECK_REMARK, text))
    message = " ".join([message, *(flag.text for flag in doubts)])
    return QuantizerReport(True, None, message, 0.0, 0.0, None, errors, tuple(doubts), names)


def _first(mask: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(each) for each in np.unravel_index(int(mask.byte().argmax()), mask.shape))
