"""Run the calls that torch implements only for CUDA."""

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

_PRODUCTS = (torch.mm, torch.bmm, torch.addmm, torch.baddbmm)


def call(func: Any, mode: TorchFunctionMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, OpOverload | OpOverloadPacket):
        return _custom_operator(func, mode, args, kwargs)
    if func in _PRODUCTS:
        return _product(func, args, kwargs)
    return func(*args, **kwargs)


def _product(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only CUDA has `out_dtype`. Widening the operands gives the same sums."""
    if args and isinstance(args[-1], torch.dtype):
        args, dtype = args[:-1], args[-1]
    elif (dtype := kwargs.pop("out_dtype", None)) is None:
        return func(*args, **kwargs)

    def widened(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, torch.Tensor) else value

    kwargs = {name: x if name == "out" else widened(x) for name, x in kwargs.items()}
    with torch.autocast("cpu", enabled=False):  # It would narrow them again.
        return func(*map(widened, args), **kwargs)


def _custom_operator(
    func: Any, mode: TorchFunctionMode, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the CUDA kernel of a library's operator. torch has left `mode`, so enter it again."""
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
