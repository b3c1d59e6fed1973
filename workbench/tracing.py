"""torch's tracers and transforms see only torch's operators, and not a kernel on raw pointers."""

import functools
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_C = torch._C
_PROXY = _C._TorchDispatchModeKey.PROXY


def is_recorded() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or `torch.export` is recording this thread."""
    if _C._is_tracing():
        return True
    if _C._len_torch_dispatch_stack() and _C._get_dispatch_mode(_PROXY) is not None:
        return True
    return _C._is_torch_function_mode_enabled() and bool(
        torch._ops._get_dispatch_mode_pre_dispatch(_PROXY)
    )


def is_transformed() -> bool:
    """Whether `vmap`, another of `torch.func`, or forward-mode AD is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    return is_dynamo_compiling() or is_recorded() or is_transformed()


def untraceable(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`torch.compile` calls it between two graphs. Tracers, which cannot, are refused."""

    @functools.wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)  # type: ignore[no-any-return]
        if is_recorded() or (is_transformed() and _is_any_transformed(*args, *kwargs.values())):
            raise RuntimeError(
                f"{function.__name__} cannot be traced or transformed, as by make_fx, jit.trace, "
                "vmap or forward-mode AD; call it outside, on the whole batch."
            )
        return function(*args, **kwargs)

    return guarded


def _is_any_transformed(*values: object) -> bool:
    members = [each for value in values if is_dataclass(value) for each in _fields(value)]
    tensors = [value for value in (*values, *members) if isinstance(value, torch.Tensor)]
    # Under `torch.func.grad`, even the tensors that a function makes for itself are wrapped.
    return any(
        _C._functorch.is_functorch_wrapped_tensor(x)
        or forward_ad.unpack_dual(x).tangent is not None
        for x in (*tensors, torch.empty(0))
    )


def _fields(value: Any) -> list[object]:
    return [getattr(value, field.name, None) for field in fields(value)]
