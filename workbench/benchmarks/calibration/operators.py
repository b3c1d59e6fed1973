"""Common operators and fused chains, in plain torch, on which the gate was developed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as nn

from workbench.benchmarks.calibration.mistakes import Operator, normal

Shape = tuple[int, ...]


_ROWS, _WIDE, _COLUMN = (48, 250), (8, 4000), (250,)
_IMAGES, _SIGNALS, _VOLUMES = (2, 8, 18, 22), (2, 8, 122), (2, 4, 6, 10, 10)
_HEADS: list[Shape] = [(1, 2, 186, 32)] * 3


def _operator(function: Callable[..., Tensor], shapes: list[Shape], scale: float = 1) -> Operator:
    return Operator(function, normal(*shapes, scale=scale))


def _padded(x: Tensor) -> Tensor:
    """Pad each row with zeros to a power of two, as a kernel's block does."""
    return nn.pad(x, (0, 2 ** (x.shape[-1] - 1).bit_length() - x.shape[-1]))


def _over_padded_rows(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Let the padding count as elements of the row, in its mean or its sum of exponentials."""
    output, width = function(*map(_padded, inputs)), inputs[0].shape[-1]
    return output[..., :width] if output.ndim == inputs[0].ndim else output


def _seen(x: Tensor, shift: int, window: int = 2**30) -> Tensor:
    distance = torch.arange(x.shape[-2])[:, None] - torch.arange(x.shape[-2])
    return (distance >= -shift) & (distance < window)


def _masked(function: Callable[..., Tensor], shapes: list[Shape]) -> Operator:
    return Operator(
        partial(function, 0), normal(*shapes), {"mask off by one": partial(function, 1)}
    )


def _causal(shift: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    mask = _seen(q, shift) if shift else None
    return nn.scaled_dot_product_attention(q, k, v, mask, is_causal=not shift)


def _windowed(shift: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return nn.scaled_dot_product_attention(q, k, v, _seen(q, 0, 32 + shift))


def _scores(shift: int, q: Tensor, k: Tensor) -> Tensor:
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~_seen(q, shift), -1e4)


def _unfused_attention(shift: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(shift, q, k).softmax(-1) @ v


def _linear_attention(shift: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT).tril(shift) @ v


def _padded_softmax(shift: int, x: Tensor) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1]) >= 245 + shift, -torch.inf).softmax(-1)


def _rope(x: Tensor) -> Tensor:
    angles = torch.arange(x.shape[-2]).double()[:, None] * 0.7 ** torch.arange(x.shape[-1] // 2)
    cos, sin, (first, second) = angles.cos().to(x), angles.sin().to(x), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _recurrence(x: Tensor, gates: Tensor) -> Tensor:
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(torch.addcmul(x[:, step], gates[:, step].sigmoid(), states[-1]))
    return torch.stack(states, 1)


def _labels(x: Tensor) -> Tensor:
    return torch.arange(len(x)) * 37 % x.shape[1]


def _mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return nn.gelu(x @ up / 16) @ down / 8


_POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{x.__name__: x for x in (nn.relu, nn.gelu, nn.silu, nn.mish, nn.elu, nn.softplus)},
    **{x.__name__: x for x in (torch.sigmoid, torch.tanh, torch.exp, torch.sin, torch.erf)},
    "tanh gelu": partial(nn.gelu, approximate="tanh"),
    "log sigmoid": nn.logsigmoid,
    "leaky relu": nn.leaky_relu,
    "soft cap": lambda x: 30 * (x / 30).tanh(),
    "glu": nn.glu,
}
_ALONG_ROWS: dict[str, Callable[..., Tensor]] = {
    **{x.__name__: x for x in (torch.sum, torch.mean, torch.var, torch.std, torch.logsumexp)},
    **{x.__name__: x for x in (torch.softmax, torch.log_softmax, torch.cumsum, torch.logcumsumexp)},
    "norm": torch.linalg.vector_norm,
    "normalize": nn.normalize,
}
_LOSSES: dict[str, Callable[..., Tensor]] = {
    "squared error": nn.mse_loss,
    "absolute error": nn.l1_loss,
    "huber": nn.huber_loss,
    "binary cross-entropy": lambda x, y, **how: nn.binary_cross_entropy_with_logits(
        x, y.sigmoid(), **how
    ),
    "divergence": lambda x, y, **how: nn.kl_div(x.log_softmax(-1), y.softmax(-1), **how),
}

OPERATORS = {
    **{name: _operator(x, [_ROWS], scale=2) for name, x in _POINTWISE.items()},
    **{name: _operator(partial(x, dim=-1), [_ROWS]) for name, x in _ALONG_ROWS.items()},
    **{name: _operator(partial(x, reduction="none"), [_ROWS] * 2) for name, x in _LOSSES.items()},
    "peaked softmax": _operator(lambda x: x.softmax(-1), [_ROWS], scale=8),
    "wide softmax": _operator(lambda x: x.softmax(-1), [_WIDE]),
    "column sums": _operator(lambda x: x.sum(0), [(1000, 58)]),
    "cumprod": _operator(lambda x: x.cumprod(-1), [(64, 6)]),
    "recurrence": _operator(_recurrence, [(4, 24, 58)] * 2),
    "cross-entropy": _operator(
        lambda x: nn.cross_entropy(x, _labels(x), reduction="none"), [_ROWS]
    ),
    "mean squared error": _operator(nn.mse_loss, [(48, 26)] * 2, scale=3),
    "cosine similarity": _operator(nn.cosine_similarity, [_ROWS] * 2),
    "matmul": _operator(torch.matmul, [(58, 1000), (1000, 90)]),
    "batched matmul": _operator(torch.bmm, [(3, 42, 74), (3, 74, 58)]),
    "matrix by vector": _operator(torch.mv, [_ROWS, _COLUMN]),
    "linear": _operator(nn.linear, [_ROWS, (90, 250), (90,)]),
    "outer": _operator(torch.outer, [(58,), _COLUMN]),
    "conv1d": _operator(nn.conv1d, [_SIGNALS, (16, 8, 5), (16,)]),
    "conv2d": _operator(partial(nn.conv2d, padding=1), [_IMAGES, (16, 8, 3, 3), (16,)]),
    "strided conv2d": _operator(partial(nn.conv2d, stride=2), [_IMAGES, (16, 8, 4, 4)]),
    "depthwise conv2d": _operator(partial(nn.conv2d, groups=8), [_IMAGES, (8, 1, 3, 3)]),
    "transposed conv2d": _operator(nn.conv_transpose2d, [_IMAGES, (8, 6, 3, 3)]),
    "conv3d": _operator(nn.conv3d, [_VOLUMES, (6, 4, 3, 3, 3)]),
    "max pool": _operator(partial(nn.max_pool2d, kernel_size=2), [_IMAGES]),
    "average pool": _operator(partial(nn.avg_pool2d, kernel_size=3, stride=1), [_IMAGES]),
    "adaptive pool": _operator(partial(nn.adaptive_avg_pool2d, output_size=5), [_IMAGES]),
    "bilinear resize": _operator(
        partial(nn.interpolate, scale_factor=2, mode="bilinear"), [_IMAGES]
    ),
    "layer norm": _operator(
        lambda x, w, b: nn.layer_norm(x, w.shape, w, b), [_ROWS, *[_COLUMN] * 2]
    ),
    "rms norm": _operator(lambda x, w: nn.rms_norm(x, w.shape, w, 1e-6), [_ROWS, _COLUMN]),
    "group norm": _operator(lambda x, w, b: nn.group_norm(x, 4, w, b), [_IMAGES, (8,), (8,)]),
    "instance norm": _operator(nn.instance_norm, [_IMAGES]),
    "batch norm": _operator(
        lambda x, w, b: nn.batch_norm(x, None, None, w, b, training=True), [_IMAGES, (8,), (8,)]
    ),
    "add and norm": _operator(lambda x, y: nn.layer_norm(x + y, x.shape[-1:]), [_ROWS] * 2),
    "swiglu": _operator(lambda a, b: nn.silu(a) * b, [_ROWS] * 2),
    "geglu": _operator(lambda a, b: nn.gelu(a) * b, [_ROWS] * 2),
    "linear and silu": _operator(lambda x, w: nn.silu(x @ w / 16), [_ROWS, (250, 90)]),
    "mlp": _operator(_mlp, [_ROWS, (250, 128), (128, 58)]),
    "rope": _operator(_rope, _HEADS[:1]),
    "attention": _operator(nn.scaled_dot_product_attention, _HEADS),
    "causal attention": _masked(_causal, _HEADS),
    "windowed attention": _masked(_windowed, _HEADS),
    "unfused attention": _masked(_unfused_attention, _HEADS),
    "linear attention": _masked(_linear_attention, _HEADS),
    "masked scores": _masked(_scores, _HEADS[:2]),
    "padded softmax": _masked(_padded_softmax, [_ROWS]),
}
for _name in (
    *("mean", "var", "std", "softmax", "log_softmax", "logsumexp", "wide softmax"),
    *("layer norm", "rms norm", "add and norm", "mean squared error"),
):
    _twin = partial(_over_padded_rows, OPERATORS[_name].function)
    OPERATORS[_name] = replace(OPERATORS[_name], mistakes={"padded mean": _twin})
