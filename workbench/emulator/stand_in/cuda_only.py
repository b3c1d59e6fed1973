"""Call a torch function on stand-in GPU tensors, also where torch has it for CUDA alone."""

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.mm, torch.bmm, torch.addmm, torch.baddbmm)


def call(func: Any, mode: TorchFunctionMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, OpOverload | OpOverloadPacket):
        return _custom_operator(func, mode, args, kwargs)
    if func in _PRODUCTS and (kwargs.get("out_dtype") or isinstance(args[-1], torch.dtype)):
        dtype = kwargs.pop("out_dtype", None) or args[-1]
        return func(*(x.to(dtype) for x in args if isinstance(x, torch.Tensor)), **kwargs)
    return func(*args, **kwargs)


def _custom_operator(
    func: Any, mode: TorchFunctionMode, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A library's operator runs its CUDA kernel, and under `mode`, which torch has set aside."""
    overloads = [func] if isinstance(func, OpOverload) else func.op_overloads()
    namespace = overloads[0].namespace
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if namespace in ("aten", "prims", "prim") or not torch._C._dispatch_has_kernel(
        overloads[0].name()
    ):
        return func(*args, **kwargs)

    def under_mode(kernel: Any) -> Any:
        def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with mode, torch._C._EnableTorchFunction():
                return kernel.call_boxed(keys, *args, **kwargs)

        return run

    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        for each in overloads:
            if has(each.name(), "CUDA") or has(each.name(), "CompositeExplicitAutograd"):
                kernel = under_mode(torch.library.get_kernel(each, "CUDA"))
                library.impl(each, kernel, "CPU", with_keyset=True, allow_override=True)
        return func(*args, **kwargs)
