"""Liger's and FLA's own Triton kernels, unchanged, on an emulated H100."""

import importlib
import math
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn

from workbench.benchmarks.calibration.mistakes import Function, Operator, normal

_ROWS, _COLUMN, _HEADS = (48, 250), (250,), (1, 90, 2, 32)
_EPS = 1e-6


def _call(module: str, name: str, *inputs: Any, **options: Any) -> Any:
    """Both libraries look at the GPU when they are imported, so that waits for the first call."""
    return getattr(importlib.import_module(module), name)(*inputs, **options)


def _liger(name: str, **options: Any) -> Function:
    return partial(_call, "liger_kernel.transformers.functional", f"liger_{name}", **options)


def _over_padded_rows(function: Function, *inputs: Tensor) -> Any:
    return function(*(nn.pad(x, (0, 6)) for x in inputs))[..., :250]


def _emulated(
    function: Function, reference: Function, inputs: Any, padded: bool = False
) -> Operator:
    mistakes = {"padded mean": partial(_over_padded_rows, function)} if padded else {}
    dtypes = (torch.float16, torch.bfloat16)
    return Operator(function, inputs, mistakes, reference, dtypes=dtypes, target="sm_90")


def _rope_inputs(dtype: torch.dtype) -> list[Tensor]:
    angles = (3 * torch.randn(1, 24, 16)).repeat(1, 1, 2)
    q, k = torch.randn(2, 4, 24, 32), torch.randn(2, 2, 24, 32)
    return [x.to(dtype) for x in (q, k, angles.cos(), angles.sin())]


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """The tables are constants, as they are to Liger."""
    turned = (torch.cat([-x[..., 16:], x[..., :16]], -1) for x in (q, k))
    return tuple(x * cos.detach() + y * sin.detach() for x, y in zip((q, k), turned, strict=True))


def _labelled(dtype: torch.dtype) -> list[Tensor]:
    return [2 * torch.randn(96, 1000).to(dtype), torch.randint(1000, (96,))]


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return nn.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _gated_inputs(dtype: torch.dtype) -> list[Tensor]:
    return [*normal(*[_HEADS] * 3)(dtype), (nn.logsigmoid(torch.randn(_HEADS)) / 16).to(dtype)]


def _gated_attention(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> Tensor:
    state, outputs = q.new_zeros(()), []
    for t in range(q.shape[1]):
        state = state * log_decay[:, t, :, :, None].exp() + k[:, t, :, :, None] * v[:, t, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1) / math.sqrt(q.shape[-1])


def _first(function: Function, *inputs: Tensor) -> Any:
    return function(*inputs)[0]


_LIGER = {
    "Liger's rms norm": _emulated(
        _liger("rms_norm", eps=_EPS),
        lambda x, w: nn.rms_norm(x, w.shape, w, _EPS),
        normal(_ROWS, _COLUMN),
        padded=True,
    ),
    "Liger's layer norm": _emulated(
        _liger("layer_norm", eps=_EPS),
        lambda x, w, b: nn.layer_norm(x, w.shape, w, b, _EPS),
        normal(_ROWS, _COLUMN, _COLUMN),
        padded=True,
    ),
    "Liger's softmax": _emulated(
        _liger("softmax"), lambda x: x.softmax(-1), normal(_ROWS), padded=True
    ),
    "Liger's swiglu": _emulated(
        _liger("swiglu"), lambda a, b: nn.silu(a) * b, normal(_ROWS, _ROWS)
    ),
    "Liger's geglu": _emulated(
        _liger("geglu"), lambda a, b: nn.gelu(a, approximate="tanh") * b, normal(_ROWS, _ROWS)
    ),
    "Liger's rope": _emulated(_liger("rope"), _rope, _rope_inputs),
    "Liger's cross-entropy": _emulated(
        _liger("cross_entropy", reduction="none"),
        partial(nn.cross_entropy, reduction="none"),
        _labelled,
    ),
}
_FLA = {
    "FLA's attention": _emulated(
        partial(_call, "fla.ops.attn", "parallel_attn"), _attention, normal(*[_HEADS] * 3)
    ),
    "FLA's chunked GLA": _emulated(
        partial(_first, partial(_call, "fla.ops.gla", "chunk_gla")), _gated_attention, _gated_inputs
    ),
    "FLA's recurrent GLA": _emulated(
        partial(_first, partial(_call, "fla.ops.gla", "fused_recurrent_gla")),
        _gated_attention,
        _gated_inputs,
    ),
}


def installed() -> dict[str, Operator]:
    libraries = {"liger_kernel": _LIGER, "fla": _FLA}
    found = [operators for name, operators in libraries.items() if find_spec(name)]
    return {name: x for operators in found for name, x in operators.items() if find_spec("triton")}
