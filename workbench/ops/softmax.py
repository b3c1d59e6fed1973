"""`wb.softmax`: check the arguments and pick a backend."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
import torch

from workbench.arguments import as_integer, require_choice
from workbench.observation import gpu_target
from workbench.ops.overlap import check_arrays_apart, check_no_overlap
from workbench.reference.softmax import softmax as reference_softmax
from workbench.tensors import FLOAT_NAMES, as_tensor, empty, float_name
from workbench.tracing import is_traced

Array = TypeVar("Array", torch.Tensor, np.ndarray)
Backend = Callable[[torch.Tensor, torch.Tensor, int, int | None, bool], None]
_Problem = tuple[str, torch.Size, tuple[int, ...], tuple[int, ...], int, bool]

_BACKENDS = ("auto", "numba", "triton", "reference")
_SMALL_ELEMENTS = 1 << 19
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    if not isinstance(x, torch.Tensor):
        return _softmax_of_array(x, dim, out, backend, vector_bits, masked_rows)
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
        return _run(tensor, _new_like(tensor), *call)
    _check_out(tensor, out)
    if not tensor.is_meta:
        check_no_overlap(tensor, out)
    _run(tensor, out, *call)
    # Autograd must learn of the write, or it would use a saved tensor that has changed.
    torch.autograd.graph.increment_version(out)
    return out


def launch_softmax(
    x: torch.Tensor, out: torch.Tensor, dim: int, backend: str, bits: int | None, masked_rows: str
) -> torch.Tensor:
    """On checked arguments."""
    return _run(x, out, _backend(backend, x), dim, bits, masked_rows == "zero")


def jacobian_product(result: torch.Tensor, vector: torch.Tensor, dim: int) -> torch.Tensor:
    """The Jacobian of the softmax that gave `result`, times `vector`."""
    wide = result.to(torch.promote_types(result.dtype, torch.float32))
    products = vector * wide
    return (products - wide * products.sum(dim, keepdim=True)).to(result.dtype)


def _softmax_when_traced(
    x: torch.Tensor, out: Any, dim: int, backend: str, *options: Any
) -> torch.Tensor:
    from workbench.ops.traced_softmax import traced_softmax  # It registers an operator.

    require_choice("backend", backend, _BACKENDS)
    if out is not None:
        _check_out(x, out)
    result: torch.Tensor = traced_softmax(x, dim, backend, *options)
    return result if out is None else out.copy_(result)


def numba_softmax(
    x: torch.Tensor,
    out: torch.Tensor,
    dim: int,
    vector_bits: int | None,
    zero_masked: bool,
    algorithm: str = "auto",
) -> None:
    """Launch on checked arguments. `algorithm` forces one kernel, for the study of them."""
    problem = FLOAT_NAMES[x.dtype], x.shape, x.stride(), out.stride(), dim, zero_masked
    _planner()(problem, torch.get_num_threads(), vector_bits, algorithm)(x=x, out=out)


def widest_cpu_vector_bits() -> int:
    from workbench.kernels.cpu.defaults import SOFTMAX

    return SOFTMAX.isa.vector_bits


@cache
def _planner() -> Any:
    from workbench.kernels.cpu.defaults import SOFTMAX  # Numba is slow to import
    from workbench.kernels.cpu.softmax.plan import plan

    # The config is made on a miss only: hashing one would show in a small call.
    @lru_cache(maxsize=1024)
    def planned(problem: _Problem, threads: int, vector_bits: int | None, algorithm: Any) -> Any:
        config = replace(SOFTMAX, vector_bits=vector_bits, algorithm=algorithm)
        return plan(*problem, threads, config)

    return planned


def _numba(x: torch.Tensor, out: torch.Tensor, dim: int, bits: int | None, zero: bool) -> None:
    if bits is not None and bits > (widest := widest_cpu_vector_bits()):
        raise ValueError(f"vector_bits = {bits} is wider than this CPU's; use at most {widest}.")
    numba_softmax(x, out, dim, bits, zero)


def _triton(x: torch.Tensor, out: torch.Tensor, dim: int, bits: int | None, zero: bool) -> None:
    from workbench.ops.triton_softmax import triton_softmax

    triton_softmax(x, out, dim, bits, zero)


def _reference(x: torch.Tensor, out: torch.Tensor, dim: int, bits: int | None, zero: bool) -> None:
    out.copy_(reference_softmax(x, dim, zero))


def _backend(name: str, x: torch.Tensor) -> Backend:
    require_choice("backend", name, _BACKENDS)
    if name == "reference":
        return _reference
    if name == "triton" or (name == "auto" and (gpu_target.get() or not x.is_cpu)):
        return _triton
    if not x.is_cpu:
        raise ValueError(f"backend = 'numba' cannot read x on {x.device}; pass x.cpu().")
    return _numba


def _run(
    x: torch.Tensor, out: torch.Tensor, backend: Backend, dim: int, bits: int | None, zero: bool
) -> torch.Tensor:
    if not x.ndim:
        backend(x[None], out[None], 0, bits, zero)
    elif x.numel():
        backend(x, out, dim, bits, zero)
    return out


def _new_like(x: torch.Tensor) -> torch.Tensor:
    if x.numel() >= _SMALL_ELEMENTS and x.is_cpu and x.is_contiguous():
        return empty(x.shape, x.dtype)
    return torch.empty_like(x)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, call: tuple[Backend, int, int | None, bool]) -> Any:
        result = _run(x, _new_like(x), *call)
        context.save_for_backward(result)
        context.dim = call[1]
        return result

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return jacobian_product(context.saved_tensors[0], gradients[0], context.dim), None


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
