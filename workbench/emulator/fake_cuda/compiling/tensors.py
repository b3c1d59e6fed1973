"""While a compiler works, torch is left alone, but real tensors keep their sides."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from workbench.emulator.fake_cuda import devices
from workbench.emulator.fake_cuda.compiling import gradients
from workbench.emulator.fake_cuda.compiling.device_guard import without_a_driver
from workbench.emulator.fake_cuda.context import FakeCuda, unwrapped
from workbench.emulator.fake_cuda.placement import Placement
from workbench.patches import replace
from workbench.tensors import tensors_in

_OURS = "workbench.emulator."
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def all_modes() -> list[Any]:
    return list(torch.overrides._get_current_function_mode_stack())


def is_ours(mode: object) -> bool:
    return type(mode).__module__.startswith(_OURS)


def users_modes() -> list[Any]:
    return [mode for mode in all_modes() if not is_ours(mode)]


def set_modes(modes: list[Any]) -> None:
    for _ in all_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextmanager
def compiling(cuda: FakeCuda, *modes: TorchFunctionMode) -> Iterator[None]:
    """Take our modes off, and put these on. Dynamo would trace them with the user's code."""
    with ExitStack() as undo:
        undo.callback(set_modes, all_modes())
        set_modes([*users_modes(), *modes])
        replace(undo, cuda, "is_compiling", True)
        undo.enter_context(unwrapped())
        undo.enter_context(without_a_driver())
        gradients.patch(undo)
        if cuda.places_tensors:  # The fused kinds of attention are C++ that only a card runs.
            undo.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def with_cuda_named(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A bare number means that accelerator, of which a build without CUDA has none."""
    if func in ("to", torch.Tensor.to) and len(args) > 1 and type(args[1]) is int:
        args = (args[0], torch.device("cuda", args[1]), *args[2:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": torch.device("cuda", kwargs["device"])}
    return args, kwargs


class RealTensors(Placement):
    """It places the real tensors that a compiler makes, as when Inductor folds constants."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = with_cuda_named(func, args, kwargs or {})
        is_tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if (is_tracing and func not in devices.QUERIES) or any(
            type(x) not in _PLAIN or x.is_meta for x in tensors_in((*args, *kwargs.values()))
        ):
            return func(*args, **kwargs)
        if func is torch.ops.prims.device_put.default:
            func, args, kwargs = torch.Tensor.to, args[:2], {}
        return super().__torch_function__(func, types, args, kwargs)
