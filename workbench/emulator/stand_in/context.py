"""The stand-in that this thread is under, and who is asking it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from workbench.triton_support.targets import Target

_DISPATCH = ("__torch_function__", "handle_torch_function")


class Watcher(Protocol):
    """Is told of every torch function that gets or gives tensors."""

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None: ...

    def after(self, inputs: list[torch.Tensor], new: list[torch.Tensor]) -> None: ...

    def catch_up(self) -> None:
        """Autograd is about to read tensors unseen."""


@dataclass(eq=False)
class StandIn:
    target: Target
    adopts: bool = False
    """Whether tensors from before the block, meta ones too, count as being on the GPU."""
    places_tensors: bool = True
    """Whether "cuda" means CPU memory. It does not where a real GPU is meant."""
    watcher: Watcher | None = None
    backing: str = "cpu"
    undo: ExitStack = field(default_factory=ExitStack)
    is_eager: bool = False
    caches: dict[int, Callable[[], None]] = field(default_factory=dict)
    checked_packages: set[str] = field(default_factory=set)


active: ContextVar[StandIn | None] = ContextVar("stand_in", default=None)


def torch_is_asking(depth: int) -> bool:
    """Whether the caller `depth` frames up is torch itself.

    torch gets the truth: told of a GPU, it would call into CUDA, and remember that it has one.
    """
    frame = sys._getframe(depth + 1)
    while frame.f_code.co_name in _DISPATCH and frame.f_back:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    is_torch = module == "torch" or module.startswith("torch.")
    return is_torch and frame.f_code.co_name != "_cast"  # `custom_fwd` picks its GPU tensors.
