"""The softmax beside its peers, and beside loops that only move the same bytes."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.benchmarks.softmax.inputs import NORMAL, values
from workbench.experiment import Experiment, Variant
from workbench.kernels.cpu.probes.plan import run_copy_loop
from workbench.ops.softmax import softmax
from workbench.studies import softmax as study
from workbench.studies import softmax_peers as peers
from workbench.tensors import new_like

COPIES = {"copy": False, "streaming copy": True}
"""Whether each bypasses the cache. The faster one is the limit."""
_CHECKED_AT_ONCE = 1 << 17
_INTEGERS = {2: torch.int16, 4: torch.int32}

_PEER_ERROR = 1e-3
"""Their float32 sums drift over a long row. Ours is held to its documented accuracy."""

Output = torch.Tensor | dict[str, torch.Tensor]
"""A copy loop and a peer say what they are, so that neither's bound is ever applied to ours."""


def forward(name: str, chosen: list[study.Case], *, with_copies: bool = False) -> Experiment:
    def inputs(rows: int, cols: int, dtype: str, data: str = NORMAL) -> tuple[torch.Tensor, int]:
        return values(data, rows, cols, dtype), -1

    def copy(x: torch.Tensor, dim: int, out: torch.Tensor, stream: bool) -> Any:
        return {"copy": run_copy_loop(out, x, stream=stream)}

    def as_peer(function: Any) -> Any:
        return lambda *arguments: {"peer": function(*arguments)}

    def is_right(output: Output, x: torch.Tensor, dim: int) -> bool:
        rtol = max(torch.finfo(x.dtype).eps, 2e-5)
        if isinstance(output, dict):
            if "copy" in output:
                return torch.equal(output["copy"], x)
            output, rtol = output["peer"], max(rtol, _PEER_ERROR)
        # A few rows at a time, since float64 copies of the largest cases would take gigabytes.
        rows = max(1, _CHECKED_AT_ONCE // x.shape[1])
        atol = 2.0**-24 if x.dtype == torch.float16 else 2.0**-120
        return output.shape == x.shape and all(
            torch.allclose(found.double(), part.double().softmax(dim), rtol, atol)
            for found, part in zip(output.split(rows), x.split(rows), strict=True)
        )

    kernels: dict[str, Any] = {"torch": as_peer(peers.torch_softmax), "ours": peers.ours}
    if with_copies:
        kernels |= {label: partial(copy, stream=stream) for label, stream in COPIES.items()}
    variants = {label: peers.preallocated(kernel) for label, kernel in kernels.items()}
    onnx = peers.onnx_runtime()
    variants["onnx"] = replace(onnx, function=as_peer(onnx.function))
    return study.experiment(name, chosen, variants, inputs=inputs, reference=None, check=is_right)


class _OnlyMoves(torch.autograd.Function):
    """Reads, writes, saves and allocates what a softmax does."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, stream: bool) -> torch.Tensor:
        result = run_copy_loop(new_like(x), x, stream=stream)
        context.save_for_backward(result)
        context.stream = stream
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (result,) = context.saved_tensors
        return run_copy_loop(new_like(result), result, gradients[0], stream=context.stream), None


def with_backward(chosen: list[study.Case]) -> Experiment:
    """Through autograd, so all allocate their results."""

    def inputs(rows: int, cols: int, dtype: str) -> tuple[torch.Tensor, torch.Tensor]:
        return values(NORMAL, rows, cols, dtype), values(NORMAL, rows, cols, dtype)

    def both(function: Any, x: torch.Tensor, g: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.enable_grad():
            y = function(x := x.detach().requires_grad_())
            return y.detach(), torch.autograd.grad(y, x, g)[0]

    def moves(x: torch.Tensor, g: torch.Tensor, stream: bool) -> dict[str, torch.Tensor]:
        y, gradient = both(lambda x: _OnlyMoves.apply(x, stream), x, g)  # type: ignore[no-untyped-call]
        return {"copy": y, "xor": gradient.view(_INTEGERS[x.itemsize])}

    def is_right(output: Any, x: torch.Tensor, g: torch.Tensor) -> bool:
        if isinstance(output, dict):
            bits = _INTEGERS[x.itemsize]
            xor = x.view(bits) ^ g.view(bits)
            return torch.equal(output["copy"], x) and torch.equal(output["xor"], xor)
        y, rtol = x.double().softmax(-1), 2 * max(torch.finfo(x.dtype).eps, 1e-5)
        gradient = y * (g - (g * y).sum(-1, keepdim=True))
        return all(
            (found - wanted).norm() <= rtol * wanted.norm()
            for found, wanted in zip(output, (y, gradient), strict=True)
        )

    variants = {
        "torch": Variant(partial(both, lambda x: x.softmax(-1))),
        "ours": Variant(partial(both, softmax)),
        **{label: Variant(partial(moves, stream=stream)) for label, stream in COPIES.items()},
    }
    return study.experiment(
        "forward and backward", chosen, variants, inputs=inputs, reference=None, check=is_right
    )
