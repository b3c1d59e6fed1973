"""Optimizers and losses. An optimizer keeps its state in f32, whatever its gradient's dtype is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn

from workbench.benchmarks.calibration.mistakes import Function, Operator, normal, wide, with_options

_WEIGHTS, _LOGITS = (48, 250), (96, 1000)
_RATE = 1e-3


def _state(dtype: torch.dtype) -> list[Tensor]:
    """Make weights, a gradient, a first moment and a second moment."""
    weights, gradient, first, second = torch.randn(4, *_WEIGHTS).unbind()
    return [weights.clone(), gradient.to(dtype), 0.3 * first, 0.5 + second.square()]


def _sgd(p: Tensor, g: Tensor, m: Tensor, _: Tensor, nesterov: bool = True) -> None:
    m.mul_(0.9).add_(g)
    p.sub_(wide(g) + 0.9 * m if nesterov else m, alpha=_RATE)


def _adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor, decay: float = 0.01, step: int = 10) -> None:
    m.copy_(0.9 * m + 0.1 * wide(g))
    v.copy_(0.999 * v + 0.001 * wide(g) ** 2)
    update = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
    p.copy_(p - _RATE * (update + decay * p))


def _fused_adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
    options: dict[str, Any] = {"lr": _RATE, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01}
    options |= {"eps": 1e-8, "amsgrad": False, "maximize": False}
    torch._fused_adamw_([p], [wide(g)], [m], [v], [], [torch.tensor(10.0)], **options)


def _adagrad(p: Tensor, g: Tensor, _: Tensor, v: Tensor, is_late: bool = False) -> None:
    before = v.clone()
    v.addcmul_(wide(g), wide(g))
    p.addcdiv_(wide(g), (before if is_late else v).sqrt() + 1e-10, value=-10 * _RATE)


def _lion(p: Tensor, g: Tensor, m: Tensor, _: Tensor, beta: float = 0.9) -> None:
    p.mul_(1 - 0.1 * _RATE).sub_(m.lerp(wide(g), 1 - beta).sign(), alpha=_RATE)
    m.lerp_(wide(g), 0.01)


def _lamb(p: Tensor, g: Tensor, m: Tensor, v: Tensor, decay: float = 0.01) -> None:
    m.lerp_(wide(g), 0.1)
    v.lerp_(wide(g).square(), 0.001)
    update = m / (v.sqrt() + 1e-6) + decay * p
    p.sub_(_RATE * p.norm() / update.norm() * update)


def _clip(g: Tensor, other: Tensor, both: bool = True) -> Tensor:
    norm = (wide(g).square().sum() + both * wide(other).square().sum()).sqrt()
    for gradient in (g, other):
        gradient.copy_(wide(gradient) / norm.clamp(min=1))
    return norm


def _average(average: Tensor, weights: Tensor, share: float = 0.1) -> None:
    average.lerp_(weights, share)


def _optimizer(function: Function, writes: tuple[int, ...], **mistakes: dict[str, Any]) -> Operator:
    twins = with_options(function, **mistakes)
    return Operator(function, _state, twins, has_backward=False, writes=writes)


def _labelled(dtype: torch.dtype) -> list[Tensor]:
    return [2 * torch.randn(_LOGITS).to(dtype), torch.randint(_LOGITS[1], _LOGITS[:1])]


def _loss(function: Callable[..., Tensor]) -> Function:
    """Compute in f32 and round once, as a fused kernel does."""

    def rounded(x: Tensor, *rest: Tensor, **options: Any) -> Tensor:
        return function(wide(x), *map(wide, rest), **options).to(x.dtype)

    return rounded


@_loss
def _smoothed(x: Tensor, labels: Tensor, classes: int = _LOGITS[1]) -> Tensor:
    logs = x.log_softmax(-1)
    return -0.8 * logs.gather(1, labels[:, None])[:, 0] - 0.2 * logs.sum(-1) / classes


@_loss
def _with_z_loss(x: Tensor, labels: Tensor, power: int = 2) -> Tensor:
    return nn.cross_entropy(x, labels, reduction="none") + 0.01 * x.logsumexp(-1) ** power


@_loss
def _focal(x: Tensor, y: Tensor, gamma: float = 2) -> Tensor:
    signed = x * torch.where(y > 0, 1, -1)
    return -((-signed).sigmoid() ** gamma) * nn.logsigmoid(signed)


@_loss
def _preference(chosen: Tensor, rejected: Tensor, length: int = 250) -> Tensor:
    return -nn.logsigmoid(8 * (chosen - rejected).sum(-1) / length)


@_loss
def _contrastive(a: Tensor, b: Tensor, axis: int = 1) -> Tensor:
    scores = nn.normalize(a) @ nn.normalize(b).T / 0.07
    return scores.logsumexp(axis) - scores.diagonal()


OPERATORS = {
    "sgd": _optimizer(_sgd, (0, 2), no_nesterov={"nesterov": False}),
    "adamw": Operator(
        _fused_adamw,
        _state,
        with_options(_adamw, no_decay={"decay": 0}, step_off_by_one={"step": 9}),
        reference=_adamw,
        has_backward=False,
        writes=(0, 2, 3),
    ),
    "adagrad": _optimizer(_adagrad, (0, 3), stale_sum={"is_late": True}),
    "lion": _optimizer(_lion, (0, 2), wrong_beta={"beta": 0.99}),
    "lamb": _optimizer(_lamb, (0, 2, 3), no_decay={"decay": 0}),
    "gradient clipping": Operator(
        _clip,
        normal(_WEIGHTS, (8, 250)),
        {"one tensor left out": partial(_clip, both=False)},
        has_backward=False,
        writes=(0, 1),
    ),
    "moving average": Operator(
        _average, normal(_WEIGHTS, _WEIGHTS), has_backward=False, writes=(0,)
    ),
    "label smoothing": Operator(
        _smoothed, _labelled, with_options(_smoothed, padded_mean={"classes": 1024})
    ),
    "z-loss": Operator(_with_z_loss, _labelled, with_options(_with_z_loss, no_square={"power": 1})),
    "focal loss": Operator(
        _focal, normal(_WEIGHTS, _WEIGHTS), with_options(_focal, wrong_gamma={"gamma": 1.9})
    ),
    "preference loss": Operator(
        _preference,
        normal((96, 250), (96, 250)),
        with_options(_preference, padded_mean={"length": 256}),
    ),
    "contrastive loss": Operator(
        _contrastive, normal((96, 58), (96, 58)), with_options(_contrastive, wrong_axis={"axis": 0})
    ),
}
