"""Inductor writes for the target, in this process, with no timing and no cache of graphs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from workbench.emulator.fake_cuda.compiling.tensors import RealTensors, all_modes, compiling
from workbench.emulator.fake_cuda.context import required_cuda, wrap

_SETTINGS = {
    # A cache's key could not tell the emulated card from a real one.
    **dict.fromkeys(("fx_graph_cache", "fx_graph_remote_cache"), False),
    **dict.fromkeys(("autotune_local_cache", "autotune_remote_cache"), False),
    # These decide by timing.
    **dict.fromkeys(("shape_padding", "benchmark_fusion", "benchmark_epilogue_fusion"), False),
    **dict.fromkeys(("benchmark_combo_kernel", "triton.autotune_at_compile_time"), False),
    "triton.multi_kernel": 0,
    # These launch through C++ that calls CUDA.
    **dict.fromkeys(("triton.cudagraphs", "cpp_wrapper"), False),
}
_AMD_DEFAULTS = {"layout_optimization": False}
"""Inductor chooses these when it is imported, by the build of torch."""


def patch_interface(undo: ExitStack, module: Any) -> None:
    """Its interface to CUDA has kept torch's own functions, and keeps their answers."""
    interface = module.CudaInterface
    for name in (
        "current_device",
        "set_device",
        "device_count",
        "synchronize",
        "is_bf16_supported",
        "get_device_properties",
        "memory_allocated",
        "stream",
        "current_stream",
        "set_stream",
    ):
        wrap(undo, interface, name, partial(_ask, name), while_compiling=True)
    properties = partial(_ask, "get_device_properties")
    wrap(undo, interface.Worker, "get_device_properties", properties, while_compiling=True)
    for name in ("get_raw_stream", "exchange_device", "maybe_exchange_device"):
        wrap(undo, interface, name, _zero, while_compiling=True)


def _ask(name: str, _usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return getattr(torch.cuda, name)(*args, **kwargs)


def _zero(usual: Callable[..., Any], device: int) -> Any:
    return 0 if required_cuda().places_tensors else usual(device)


def patch_workers(undo: ExitStack, module: Any) -> None:
    """A worker process would not see the target."""
    wrap(undo, module, "get_compile_threads", lambda _: 1, while_compiling=True)


def patch_compiler(undo: ExitStack, module: Any) -> None:
    wrap(undo, module, "compile_fx", _compile, while_compiling=True)
    wrap(undo, module, "compile_fx_backward", _compile_backward, while_compiling=True)


@contextmanager
def _writing() -> Iterator[None]:
    cuda = required_cuda()
    no_cache = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with compiling(cuda, RealTensors(cuda)), torch._functorch.config.patch(no_cache):
        yield


def _compile(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """It calls itself once more, without the patches, when it has applied them."""
    given = kwargs.get("config_patches") or {}
    if not given and _is_inside():
        return usual(*args, **kwargs)
    defaults = {} if required_cuda().target.is_nvidia else _AMD_DEFAULTS
    with _writing():
        return usual(*args, **kwargs | {"config_patches": defaults | given | _SETTINGS})


def _is_inside() -> bool:
    return any(isinstance(mode, RealTensors) for mode in all_modes())


def _compile_backward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A backward graph is compiled when it first runs."""
    with _writing():
        return usual(*args, **kwargs)
