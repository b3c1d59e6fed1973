"""The fake CUDA that this thread is under, and who is asking it."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from workbench.patches import replace
from workbench.triton_support.device import current_device
from workbench.triton_support.targets import Target

_DISPATCH = ("__torch_function__", "handle_torch_function")


class Watcher(Protocol):
    """It is told of every torch function that gets or gives tensors."""

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None: ...

    def after(self, inputs: list[torch.Tensor], new: list[torch.Tensor]) -> None: ...

    def flush(self) -> None:
        """Autograd is about to read tensors where no mode sees it."""


@dataclass(eq=False)
class FakeCuda:
    target: Target
    poisoning: TorchFunctionMode | None = None
    """The mode that poisons new tensors, which backward passes must enter again."""
    adopts: bool = False
    """Whether tensors from before the block, meta ones too, count as being on the GPU."""
    places_tensors: bool = True
    """Whether "cuda" means CPU memory. It does not where a real GPU is meant."""
    watcher: Watcher | None = None
    is_meta: bool = False
    """Whether meta tensors stand for the GPU's, so that real ones are the host's."""
    made: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    """The storages that were made in the block."""
    undo: ExitStack = field(default_factory=ExitStack)
    is_eager: bool = False
    caches: dict[int, Callable[[], None]] = field(default_factory=dict)
    checked_packages: set[str] = field(default_factory=set)


def active_cuda() -> FakeCuda | None:
    return device.cuda if (device := current_device.get()) else None


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Under the fake CUDA, calls go to `wrapper(usual, ...)`."""
    original = inspect.getattr_static(owner, name)
    kind = type(original) if isinstance(original, classmethod | staticmethod) else None
    usual = original.__func__ if kind else original

    @functools.wraps(usual)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return usual(*args, **kwargs) if active_cuda() is None else wrapper(usual, *args, **kwargs)

    replace(undo, owner, name, kind(patched) if kind else patched)


def torch_is_asking(depth: int) -> bool:
    """Whether the caller `depth` frames up is torch itself.

    torch gets the truth: told of a GPU, it would call into CUDA, and remember that it has one.
    """
    module, function = caller(depth + 1)
    is_torch = module == "torch" or module.startswith("torch.")
    # Of torch's own code, `custom_fwd` picks out GPU tensors, and one module launches kernels.
    return is_torch and function != "_cast" and not module.startswith("torch.sparse._triton_ops")


def caller(depth: int) -> tuple[str, str]:
    """The module and the function `depth` frames up, past torch's dispatch."""
    frame = sys._getframe(depth + 1)
    while frame.f_code.co_name in _DISPATCH and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name
