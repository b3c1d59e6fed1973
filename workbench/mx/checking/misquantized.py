"""Mistakes that spoil an operand before the GEMM, each as the problem that it then solves."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from workbench.formats.scales import RECIPES
from workbench.mx.checking.bound import Problem
from workbench.mx.checking.least_bits import unscaled_values
from workbench.mx.checking.misreadings import Misreading, Readings, on_either_side
from workbench.mx.codec import encoded, quantize
from workbench.mx.operands import Operand
from workbench.mx.parts import pack_nibbles, unpack_nibbles
from workbench.mx.tensor import MXTensor

_USABLE_GAINS = 2.0**-116, 2.0**116


def suspects(problem: Problem) -> Iterator[Misreading]:
    yield from on_either_side(problem, _with_inverted_scales)
    for name, axis in (("b", "N"), ("a", "M")):
        side = getattr(problem, name)
        gain = getattr(side, "tensor_scale", None)
        if gain is not None and (gain.ndim or not _is_usable(gain)):
            continue
        for cause, detail, wrong in _along_the_rows(side):
            suspect = replace(problem, a=wrong) if name == "a" else replace(problem, b=wrong)
            if gain is not None and isinstance(wrong, torch.Tensor):
                suspect = replace(suspect, terms=problem.terms.times(gain.expand(problem.shape)))
            yield Misreading(cause, detail.format(name, axis), suspect)


def _is_usable(gain: torch.Tensor) -> bool:
    return bool(((gain > _USABLE_GAINS[0]) & (gain < _USABLE_GAINS[1])).all())


def _with_inverted_scales(side: Operand) -> Readings:
    if not isinstance(side, MXTensor) or side.scales is None:
        return
    cause, gain = "quantizer_scale_inverted", side.tensor_scale
    if side.format.has_float_scales:
        wrong = encoded(side.dequantize(), 1 / side.scales, side.block, side.format)
        detail = "the values of {} were multiplied by their scales, not divided, to quantize them"
        yield (cause, detail, 0), replace(wrong, scales=side.scales)
    elif gain is not None and _is_usable(gain):
        detail, values = (
            "the quantizer of {} was given its tensor scale's reciprocal",
            side.dequantize(),
        )
        for rule in RECIPES:
            wrong = quantize(values, side.block, rule, format=side.format, tensor_scale=1 / gain)
            yield (cause, detail, rule), replace(wrong, tensor_scale=gain)
            yield (cause, detail, (rule, "and so was the GEMM")), wrong


def _along_the_rows(side: Operand) -> Iterator[tuple[str, str, Operand]]:
    """A plain tensor among these lacks the tensor scale."""
    rows, k = side.shape[-2:]
    if rows == k:
        yield "operand_transposed", "{0} is read as [K, {1}]; it is [{1}, K]", _transposed(side)
    if not isinstance(side, MXTensor) or side.scales is None:
        return
    if rows == k and side.scales.shape[-2] == rows:
        detail = "the scales of {} are applied to blocks along {}, not along K"
        yield "wrong_axis", detail, _transposed(replace(side, data=_transposed_codes(side)))
    if not side.format.has_float_scales and rows % side.block:
        return
    values, detail = side.dequantize().mT, "{} was quantized along {}, not along K"
    for rule in side.format.scale_rules[: 1 if side.format.has_float_scales else None]:
        wrong = quantize(
            values, side.block, rule, format=side.format, tensor_scale=side.tensor_scale
        )
        assert wrong.scales is not None
        yield "wrong_axis", detail, _transposed(wrong)
        if rows == k:
            yield "wrong_axis", f"{detail}, and taken as it came", wrong
        if wrong.scales.numel() == side.scales.numel():
            for table in (wrong.scales, wrong.scales.mT):
                misread = replace(
                    side, data=_transposed_codes(wrong), scales=table.reshape(side.scales.shape)
                )
                yield "wrong_axis", f"{detail}, and its scales are read along K", misread


def _transposed(side: Operand) -> Operand:
    if isinstance(side, torch.Tensor):
        return side.mT
    if not side.format.has_float_scales:  # bfloat16 holds an element times a scale byte.
        return unscaled_values(side).mT.bfloat16()
    scales = None if side.scales is None else side.scales.mT
    return MXTensor(side.data.mT, scales, side.block[::-1], format=side.format)


def _transposed_codes(side: MXTensor) -> torch.Tensor:
    if side.format.element.per_byte == 1:
        return side.data.mT
    return pack_nibbles(unpack_nibbles(side.data).mT)
