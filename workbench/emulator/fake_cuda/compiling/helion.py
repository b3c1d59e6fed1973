"""Helion compiles with Inductor's parts, on fake tensors of its own, and then launches Triton."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from workbench.emulator.fake_cuda.compiling.tensors import RealTensors, compiling
from workbench.emulator.fake_cuda.context import required_cuda, wrap
from workbench.triton_support.caches import keeping_the_folder
from workbench.triton_support.device import current_device


def patch_kernels(undo: ExitStack, module: Any) -> None:
    for name in ("__call__", "bind"):
        wrap(undo, module.Kernel, name, _apart)
    wrap(undo, module.BoundKernel, "autotune", _choose)
    wrap(undo, module.BoundKernel, "compile_config", _load)


def patch_compiler(undo: ExitStack, module: Any) -> None:
    always = partial(wrap, undo, module.CompileEnvironment, while_compiling=True)
    always("__enter__", _enter)
    always("__exit__", _exit)


def _enter(usual: Callable[..., Any], environment: Any) -> Any:
    cuda = required_cuda()
    environment.workbench_undo = undo = ExitStack()
    undo.enter_context(compiling(cuda, RealTensors(cuda)))
    return usual(environment)


def _exit(usual: Callable[..., Any], environment: Any, *error: object) -> Any:
    with environment.workbench_undo:
        return usual(environment, *error)


def _apart(usual: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel keeps its code and its configuration, so it starts anew in a block and after it."""
    cuda = required_cuda()
    if getattr(kernel, "workbench_target", None) is not cuda.target:
        _forget(kernel)
        kernel.workbench_target = cuda.target
        cuda.undo.callback(_forget, kernel)
    return usual(kernel, *args, **kwargs)


def _forget(kernel: Any) -> None:
    kernel.reset()
    kernel.workbench_target = None


def _load(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with keeping_the_folder():
        return usual(*args, **kwargs)


def _choose(_usual: Any, bound: Any, args: Sequence[Any], **_options: Any) -> Any:
    """Nothing can be timed, so the first listed configuration wins, or else Helion's default.
    The other listed ones run once, on copies of the arguments, for their findings."""
    first, *others = bound.configs or [bound.config_spec.default_config()]
    device: Any = current_device.get()
    if device.options.configs != "first" and not device.traces:
        for config in others:
            bound.compile_config(config)(*tree_map_only(torch.Tensor, _copied, tuple(args)))
    bound.set_config(first)
    return first


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """The code is written for the tensor's strides."""
    return copy.deepcopy(tensor.detach())
