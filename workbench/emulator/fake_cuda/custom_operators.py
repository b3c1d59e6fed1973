"""Run the CUDA kernel of a library's operator, where torch would look for a CPU kernel."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import dispatch_functorch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from workbench.emulator.fake_cuda.context import required_cuda


def overloads_of(packet: OpOverloadPacket) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads()]


@contextmanager
def under(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter our modes again for a user's code, if torch has left them on its way there."""
    cuda = required_cuda()
    if any(getattr(each, "cuda", None) is cuda for each in _get_current_function_mode_stack()):
        yield
        return
    with cuda.poisoning or nullcontext(), mode, torch._C._EnableTorchFunction():
        yield


def call(func: Any, mode: TorchFunctionMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a torch function on GPU tensors. torch has left our modes; a kernel re-enters them."""
    if func is custom_function_call:  # An `autograd.Function` under a transform of `torch.func`.
        with mode:
            return dispatch_functorch(func, args, kwargs)  # Calling it would come back here.
    if not isinstance(func, OpOverload | OpOverloadPacket):
        return func(*args, **kwargs)
    overloads: list[Any] = [func] if isinstance(func, OpOverload) else overloads_of(func)
    namespace = overloads[0].namespace
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if namespace in ("aten", "prims", "prim") or not torch._C._dispatch_has_kernel(
        overloads[0].name()
    ):
        return func(*args, **kwargs)

    def under_mode(kernel: Any) -> Any:
        def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with under(mode), torch._C._EnableTorchFunction():
                return kernel.call_boxed(keys, *args, **kwargs)

        return run

    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        for each in overloads:
            if has(each.name(), "CUDA") or has(each.name(), "CompositeExplicitAutograd"):
                kernel = under_mode(torch.library.get_kernel(each, "CUDA"))
                library.impl(each, kernel, "CPU", with_keyset=True, allow_override=True)
        return func(*args, **kwargs)
