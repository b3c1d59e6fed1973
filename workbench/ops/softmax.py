"""`wb.softmax`: check the arguments and pick a backend."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from workbench.arguments import as_integer, require_choice
from workbench.ops.numba_softmax import contiguous_plan, numba_softmax
from workbench.ops.overlap import check_arrays_apart, check_no_overlap
from workbench.ops.softmax_gradient import softmax_gradient
from workbench.reference.softmax import softmax as reference_softmax
from workbench.tensors import as_tensor, float_name, new_like
from workbench.tracing import is_traced
from workbench.triton_support.device import is_tracing

Array = TypeVar("Array", torch.Tensor, np.ndarray)
Backend = Callable[[torch.Tensor, torch.Tensor, int, int | None, bool], None]

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# A small call is mostly look-ups, and those in torch's large namespace are slow.
_TENSOR, _thread_count = torch.Tensor, torch.get_num_threads
_increment_version = torch._C._increment_version


def softmax(
    x: Array,
    dim: int = -1,
    *,
    out: Array | None = None,
    backend: str = "auto",
    vector_bits: int | None = None,
    masked_rows: str = "nan",
) -> Array:
    """Softmax of a torch tensor or NumPy array along `dim`, as the same kind of array.

    `out` may be `x`. `backend` is "numba", "triton" (emulated on a CPU tensor), "reference"
    or "auto". `vector_bits` is the width of one load, from one element's size to the widest
    that is legal, which is the default. A row of nothing but -inf gives NaN, or zeros with
    `masked_rows="zero"`.
    """
    if not isinstance(x, _TENSOR):
        return _softmax_of_array(x, dim, out, backend, vector_bits, masked_rows)
    is_default = vector_bits is None and backend == "auto" and masked_rows == "nan"
    if is_default and (result := _plain_softmax(x, dim, out)) is not None:
        return result
    tensor, traced = as_tensor("x", x), is_traced()
    float_name("x's dtype", tensor.dtype)
    dim = _checked_dim(dim, tensor.ndim)
    if vector_bits is not None:
        vector_bits = _checked_vector_bits(vector_bits, tensor.dtype)
    require_choice("masked_rows", masked_rows, ("nan", "zero"))
    if traced:
        return _softmax_when_traced(tensor, out, dim, backend, vector_bits, masked_rows)
    call = _backend(backend, tensor), dim, vector_bits, masked_rows == "zero"

    if out is None:
        if tensor.requires_grad and torch.is_grad_enabled():
            return _WithGradient.apply(tensor, call)  # type: ignore[no-any-return,no-untyped-call]
        return _run(tensor, new_like(tensor), *call)
    _check_out(tensor, out)
    if not tensor.is_meta:
        check_no_overlap(tensor, out)
    _run(tensor, out, *call)
    # Autograd must learn of the write, or it would use a saved tensor that has changed.
    _increment_version((out,))
    return out


def launch_softmax(
    x: torch.Tensor, out: torch.Tensor, dim: int, backend: str, bits: int | None, masked_rows: str
) -> torch.Tensor:
    """On checked arguments."""
    return _run(x, out, _backend(backend, x), dim, bits, masked_rows == "zero")


def _plain_softmax(x: torch.Tensor, dim: int, out: Any) -> torch.Tensor | None:
    """The usual call, with no more checks than it needs. None for any other, and for a bad one."""
    if is_traced() or is_tracing() or type(dim) is not int or type(x) is not _TENSOR:
        return None
    try:
        if not (x.is_cpu and x.is_contiguous()) or x.requires_grad or x.is_neg():
            return None
        shape, dtype, source = x.shape, x.dtype, x.data_ptr()
        if out is not None:
            if not (type(out) is _TENSOR and out.is_cpu and out.is_contiguous()):
                return None
            if out.dtype is not dtype or out.shape != shape or out.requires_grad or out.is_neg():
                return None
            if 0 < abs(source - (target := out.data_ptr())) < x.nbytes:
                return None
    except RuntimeError:  # A nested tensor has no shape, and one that is not strided no address.
        return None
    if (launch := contiguous_plan(dtype, shape, dim, _thread_count())) is None:
        return None
    if out is None:
        out = new_like(x)
        target = out.data_ptr()
    else:
        _increment_version((out,))
    launch(source, target)
    return out  # type: ignore[no-any-return]


def _softmax_when_traced(
    x: torch.Tensor, out: Any, dim: int, backend: str, *options: Any
) -> torch.Tensor:
    from workbench.ops.traced_softmax import traced_softmax  # It registers an operator.

    require_choice("backend", backend, _CHOICES)
    if out is not None:
        _check_out(x, out)
    result: torch.Tensor = traced_softmax(x, dim, backend, *options)
    return result if out is None else out.copy_(result)


def _triton(x: torch.Tensor, out: torch.Tensor, dim: int, bits: int | None, zero: bool) -> None:
    from workbench.ops.triton_softmax import triton_softmax

    triton_softmax(x, out, dim, bits, zero)


def _reference(x: torch.Tensor, out: torch.Tensor, dim: int, bits: int | None, zero: bool) -> None:
    out.copy_(reference_softmax(x, dim, zero))


_BACKENDS: dict[str, Backend] = {"numba": numba_softmax, "triton": _triton, "reference": _reference}
_CHOICES = ("auto", *_BACKENDS)


def _backend(name: str, x: torch.Tensor) -> str:
    require_choice("backend", name, _CHOICES)
    if name == "auto":
        return "triton" if is_tracing() or not x.is_cpu else "numba"
    if name == "numba" and not x.is_cpu:
        raise ValueError(f"backend = 'numba' cannot read x on {x.device}; pass x.cpu().")
    return name


def _run(
    x: torch.Tensor, out: torch.Tensor, backend: str, dim: int, bits: int | None, zero: bool
) -> torch.Tensor:
    if not x.ndim:
        _BACKENDS[backend](x[None], out[None], 0, bits, zero)
    elif x.numel():
        _BACKENDS[backend](x, out, dim, bits, zero)
    return out


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, call: tuple[str, int, int | None, bool]) -> Any:
        result = _run(x, new_like(x), *call)
        context.save_for_backward(result)
        context.backend, context.dim = call[:2]
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        (result,) = context.saved_tensors
        return softmax_gradient(result, gradients[0], context.dim, context.backend), None


def _softmax_of_array(
    x: np.ndarray, dim: int, out: Any, backend: str, vector_bits: int | None, masked_rows: str
) -> np.ndarray:
    tensor = as_tensor("x", x)
    if out is None:
        out = np.empty(x.shape, x.dtype.newbyteorder("="))
    elif not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__} and x a NumPy array; pass the same kind.")
    elif not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array.")
    else:  # torch may be handed a copy of either, in which no overlap would show
        check_arrays_apart(x, out)
    target = as_tensor("out", out)
    softmax(
        tensor, dim, out=target, backend=backend, vector_bits=vector_bits, masked_rows=masked_rows
    )
    if target.data_ptr() != out.ctypes.data:  # torch could not describe it, and wrote a copy
        written = target.view(_INTEGERS[target.itemsize])
        out[...] = written.numpy().view(out.dtype.newbyteorder("="))
    return out  # type: ignore[no-any-return]


def _checked_dim(dim: int, rank: int) -> int:
    if type(dim) is not int:
        dim = as_integer("dim", dim)
    rank = rank or 1
    if not -rank <= dim < rank:
        raise ValueError(f"dim = {dim} is not an axis of x; use {-rank} to {rank - 1}.")
    return dim % rank


def _checked_vector_bits(bits: int, dtype: torch.dtype) -> int:
    bits, element_bits = as_integer("vector_bits", bits), 8 * dtype.itemsize
    if bits < element_bits or bits & (bits - 1):
        raise ValueError(
            f"vector_bits = {bits} is no whole vector of {dtype}; use a power of two from "
            f"{element_bits}, or None for the widest."
        )
    return bits


def _check_out(x: torch.Tensor, out: object) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out is a {type(out).__name__} and x a torch tensor; pass the same kind.")
    if as_tensor("out", out) is not out:
        raise ValueError("out is a lazily negated view; pass a tensor from torch.empty.")
    if out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype} and x {x.dtype}; make them equal.")
    if out.shape != x.shape:
        raise ValueError(
            f"out has shape {tuple(out.shape)} and x {tuple(x.shape)}; make them equal."
        )
    if not (out.is_cpu and x.is_cpu) and out.device != x.device:
        raise ValueError(f"out is on {out.device} and x on {x.device}; put them on one device.")
    if (x.requires_grad or out.requires_grad) and torch.is_grad_enabled():
        raise ValueError("out= cannot carry a gradient; leave it out, or use torch.no_grad().")
