"""Selections, routing and cache updates. Each selection breaks ties unlike its reference."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn

from workbench.benchmarks.calibration.mistakes import Function, Operator, normal, wide, with_options

_TOKENS, _EXPERTS, _WIDTH = 96, 60, 250
_Pair = tuple[Tensor, Tensor]


def _top(x: Tensor, k: int, skip: int = 0) -> _Pair:
    """In float64 this is torch's top-k. Otherwise the later of two equal elements wins."""
    if x.dtype == torch.float64:
        values, indices = x.topk(k)
        return values, indices
    values, indices = x.flip(-1).sort(descending=True, stable=True)
    places = [*range(k - 1), k - 1 + skip]
    return values[:, places], x.shape[-1] - 1 - indices[:, places]


def _argsort(x: Tensor, bits: int = 0) -> Tensor:
    """With `bits`, the keys lose that many of their last bits, as in a radix sort cut short."""
    if bits:
        x = (x.view({2: torch.int16, 4: torch.int32}[x.itemsize]) >> bits << bits).view(x.dtype)
    return _top(x, x.shape[-1])[1]


def _greedy(x: Tensor, seen: int | None = None) -> Tensor:
    return _top(x[:, :seen], 1)[1][:, 0]


def _softmax_router(logits: Tensor, renormalize: bool = True) -> _Pair:
    weights, experts = _top(wide(logits).softmax(-1), 4)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int()


def _sigmoid_router(logits: Tensor, bias: Tensor, leak: float = 0) -> _Pair:
    """The bias steers the choice of experts, and must stay out of their weights."""
    scores = wide(logits).sigmoid()
    experts = _top(scores + wide(bias) / 10, 4)[1]
    weights = (scores + leak * wide(bias) / 10).gather(1, experts)
    return 2.5 * weights / weights.sum(-1, keepdim=True), experts


def _load_balance(logits: Tensor, tokens: int = _TOKENS) -> tuple[Tensor, ...]:
    shares = wide(logits).softmax(-1)
    experts = _top(shares, 2)[1]
    return shares.sum(0) / tokens, experts, experts.flatten().bincount(minlength=_EXPERTS)


def _routed(dtype: torch.dtype) -> list[Tensor]:
    rows = torch.randperm(4 * _TOKENS).view(_TOKENS, 4)
    return [torch.randn(4 * _TOKENS, _WIDTH).to(dtype), torch.rand(_TOKENS, 4).to(dtype), rows]


def _combine(outputs: Tensor, weights: Tensor, rows: Tensor, experts: int = 4) -> Tensor:
    """Each expert's share is rounded and added in turn, as a loop of `index_add_` does."""
    total = outputs.new_zeros(_TOKENS, _WIDTH)
    for expert in range(experts):
        total = total + outputs[rows[:, expert]] * weights[:, expert, None]
    return total


def _paged(dtype: torch.dtype) -> list[Tensor]:
    keys, cache = torch.randn(24, 2, 58).to(dtype), torch.randn(40, 16, 2, 58).to(dtype)
    return [keys, cache, torch.randperm(40 * 16 - 1)[:24]]


def _append(keys: Tensor, cache: Tensor, slots: Tensor, shift: int = 0) -> None:
    cache.view(-1, *keys.shape[1:])[slots + shift] = keys


def _rotate_and_append(keys: Tensor, cache: Tensor, slots: Tensor, shift: int = 0) -> Tensor:
    first, second = wide(keys).chunk(2, -1)
    rates = 0.7 ** torch.arange(first.shape[-1], dtype=first.dtype)
    angles = (slots % 16 + shift)[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(keys.dtype)
    _append(rotated, cache, slots)
    return rotated


def _add_and_norm(x: Tensor, residual: Tensor, weight: Tensor, width: int = _WIDTH) -> Tensor:
    total = wide(residual.add_(x))
    return (total * (total.square().sum(-1, keepdim=True) / width).rsqrt()).to(x.dtype) * weight


def _convolution_step(x: Tensor, window: Tensor, taps: Tensor, shift: int = -1) -> Tensor:
    window.copy_(window.roll(shift, -1))
    window[..., -1] = x
    return nn.silu((wide(window) * wide(taps)).sum(-1)).to(x.dtype)


def _forward(function: Function, inputs: Any, **mistakes: dict[str, Any]) -> Operator:
    return Operator(function, inputs, with_options(function, **mistakes), has_backward=False)


_LOGITS = normal((_TOKENS, _EXPERTS))
_ROWS = (48, _WIDTH)
OPERATORS = {
    "top-k": _forward(partial(_top, k=8), normal((48, 1000)), next_best={"skip": 1}),
    "argsort": _forward(_argsort, normal(_ROWS), short_keys={"bits": 2}),
    "greedy sampling": _forward(_greedy, normal((_TOKENS, 1000)), whole_blocks={"seen": 896}),
    "softmax router": replace(
        _forward(_softmax_router, _LOGITS, not_renormalized={"renormalize": False}),
        has_backward=True,
    ),
    "sigmoid router": _forward(
        _sigmoid_router, normal((_TOKENS, _EXPERTS), (_EXPERTS,)), biased_weights={"leak": 1}
    ),
    "load balance": _forward(_load_balance, _LOGITS, padded_mean={"tokens": 98}),
    "combine experts": Operator(
        _combine, _routed, with_options(_combine, one_short={"experts": 3})
    ),
    "paged cache": replace(_forward(_append, _paged, next_slot={"shift": 1}), writes=(1,)),
    "rope into a cache": replace(
        _forward(_rotate_and_append, _paged, next_position={"shift": 1}), writes=(1,)
    ),
    "residual and norm": replace(
        _forward(_add_and_norm, normal(_ROWS, _ROWS, (_WIDTH,)), padded_mean={"width": 256}),
        writes=(1,),
    ),
    "convolution step": replace(
        _forward(
            _convolution_step,
            normal((8, _WIDTH), (8, _WIDTH, 4), (_WIDTH, 4)),
            rolls_back={"shift": 1},
        ),
        writes=(1,),
    ),
}
