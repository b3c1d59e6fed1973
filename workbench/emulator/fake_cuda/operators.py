"""Give an ATen operator a kernel of ours where the CPU's differs from CUDA's.

The kernels sit in torch's dispatcher, just above the CPU's. So they are reached from composite
functions and from backward passes too, and other operators cost nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from workbench.emulator.fake_cuda import cuda_only, generators, widening
from workbench.emulator.fake_cuda.context import active_cuda
from workbench.emulator.fake_cuda.custom_operators import overloads_of
from workbench.emulator.fake_cuda.sides import runs_on_gpu
from workbench.tensors import tensors_in

Kernel = Callable[..., Any]
"""It takes the CPU's kernel and then the operator's arguments, and may return NotImplemented."""

_KEY = "BackendSelect"
_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_CPU = DispatchKeySet(DispatchKey.CPU)


def patch(undo: ExitStack) -> None:
    library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for operator, kernel in _kernels():
        library.impl(operator, partial(_dispatch, operator, kernel), _KEY, with_keyset=True)


def _dispatch(
    operator: OpOverload, kernel: Kernel, keys: DispatchKeySet, /, *args: Any, **kwargs: Any
) -> Any:
    keys &= _BELOW
    with torch._C.DisableTorchFunction():
        is_ours = active_cuda() and keys.highestPriorityTypeId() == DispatchKey.CPU
        if is_ours and runs_on_gpu(tensors_in((*args, *kwargs.values()))):
            result = kernel(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return operator.redispatch(keys, *args, **kwargs)


@cache
def _kernels() -> list[tuple[OpOverload, Kernel]]:
    kernels: list[tuple[OpOverload, Kernel]] = []
    for name, kernel in (widening.KERNELS | cuda_only.KERNELS).items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        bound = partial(kernel, partial(operator.redispatch, _CPU))
        kernels += [(operator, bound), *_writing_forms(operator, bound)]
    for name in generators.DRAWING:
        for operator in overloads_of(getattr(torch.ops.aten, name)):
            if "generator" in _names(operator) and _has_kernel(operator, "CPU"):
                kernels.append((operator, partial(_draw, operator)))
    return kernels


def _draw(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    position = _names(operator).index("generator")
    if len(args) > position or kwargs.get("generator") is not None:
        return NotImplemented
    return operator.redispatch(_CPU, *args, **kwargs | {"generator": generators.default()})


def _writing_forms(operator: OpOverload, kernel: Kernel) -> Iterator[tuple[OpOverload, Kernel]]:
    """Yield the operator's `out=` and in-place forms, unless torch builds them on it anyway."""
    in_place = getattr(torch.ops.aten, f"{operator.overloadpacket.__name__}_", None)
    for packet in filter(None, (operator.overloadpacket, in_place)):
        for form in overloads_of(packet):
            outs = [x.name for x in form._schema.arguments if x.is_out]
            is_form = [x for x in _names(form) if x not in outs] == _names(operator)
            is_native = _has_kernel(form, "CPU") or operator._overloadname == "dtype"
            if is_form and form._schema.is_mutable and is_native:
                yield form, partial(_write, kernel, outs)


def _write(kernel: Kernel, outs: list[str], /, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in outs] or [args[0]]
    if (result := kernel(*args, **kwargs)) is NotImplemented:
        return result
    pairs = list(zip(targets, tensors_in([result]), strict=True))
    if any(x.dtype != y.dtype or (x.shape != y.shape and not outs) for x, y in pairs):
        return NotImplemented  # torch says what is wrong.
    for target, value in pairs:
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _names(operator: OpOverload) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def _has_kernel(operator: OpOverload, key: str) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )
