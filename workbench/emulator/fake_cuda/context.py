"""The state of the fake CUDA that this thread is under, and the means to patch torch for it."""

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from workbench.emulator.fake_cuda.sides import Side, mark, marked_side, memory_of
from workbench.patches import replace
from workbench.triton_support.device import current_device
from workbench.triton_support.targets import Target

_DISPATCH = ("__torch_function__", "handle_torch_function")
_SEE_THE_GPU = (
    *("torch.sparse._triton_ops", "torch.optim", "torch.cuda.graphs"),
    *("torch.amp.grad_scaler", "torch.amp.autocast_mode", "torch.cuda.amp.common"),
)
"""These parts of torch use the GPU as a library does, only through what the fake CUDA answers."""

_WRITE_FOR_THE_GPU = (
    "torch._inductor.",
    "torch._dynamo.device_interface",
    "torch._dynamo.variables.optimizer",
    "torch._subclasses.functional_tensor",
    "torch._prims.rng_prims",
    "torch.utils._triton",
)
"""These see it too, but not while they are imported: what they learn then would outlast a block."""

WRAPPED: dict[tuple[ModuleType, str], Callable[..., Any]] = {}
"""The functions of modules that `wrap` has replaced."""


class Watcher(Protocol):
    """A watcher is told of every torch function that takes or returns tensors."""

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None: ...

    def after(self, inputs: list[torch.Tensor], new: list[torch.Tensor]) -> None: ...

    def flush(self) -> None:
        """Run the pending launches, since autograd is about to read tensors past our modes."""


@dataclass(eq=False)
class FakeCuda:
    target: Target
    poisoning: TorchFunctionMode | None = None
    """This mode poisons new tensors. A backward pass must enter it again."""
    adopts: bool = False
    """Whether tensors from before the block, meta ones too, count as being on the GPU."""
    places_tensors: bool = True
    """Whether "cuda" means CPU memory. It does not where a real GPU is meant."""
    watcher: Watcher | None = None
    is_meta: bool = False
    """Whether meta tensors stand for the GPU's, so that real ones are the host's."""
    made: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    """These storages were made in the block. They are kept only where tensors are adopted."""
    undo: ExitStack = field(default_factory=ExitStack)
    is_compiling: bool = False
    """Whether `torch.compile` is at work. Its fake tensors truly say that they are on "cuda"."""
    caches: dict[int, Callable[[], None]] = field(default_factory=dict)
    checked_packages: set[str] = field(default_factory=set)
    takes_cpu_launches: bool = False
    """Whether a launch whose tensors are all on the CPU is meant for the emulator."""
    process: int = field(default_factory=os.getpid)
    _is_inside_torch: bool = False

    @property
    def refuses(self) -> bool:
        """Whether misuse raises as on a card. Where tensors are adopted, no side is certain."""
        return not self.adopts

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self.process

    def side_of(self, tensor: torch.Tensor, *, remember: bool = False) -> Side:
        """A tensor with no mark is a CPU tensor, unless torch may just have made it past our modes.

        With `remember` it gets that mark, so that it has the same side inside torch and outside.
        """
        side = marked_side(tensor)
        if self.adopts and (side in (None, "unknown") or memory_of(tensor) not in self.made):
            is_adopted = self.places_tensors and (tensor.is_meta or not self.is_meta)
            return "device" if is_adopted else "unknown"
        if side is None:
            side = "unknown" if self._is_inside_torch else "host"
            if remember:
                mark(tensor, side)
        return side

    @contextmanager
    def inside_torch(self) -> Iterator[None]:
        """Surround a torch function. It may call back, as a backward pass or a subclass does."""
        before, self._is_inside_torch = self._is_inside_torch, True
        try:
            yield
        finally:
            self._is_inside_torch = before

    def require_own_process(self) -> None:
        """CUDA does not survive a fork, and a child's findings would not reach the block."""
        if self.refuses and self.is_forked:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with "
                "multiprocessing, you must use the 'spawn' start method"
            )


def active_cuda() -> FakeCuda | None:
    return device.cuda if (device := current_device.get()) else None


def required_cuda() -> FakeCuda:
    cuda = active_cuda()
    assert cuda is not None
    return cuda


def unsupported(reason: str) -> RuntimeError:
    return RuntimeError(
        f"The emulated GPU cannot work with the installed packages: {reason}. It supports "
        f"torch 2.11 to 2.14, and this is torch {torch.__version__}. Install a supported one, or "
        "a newer workbench."
    )


def wrap(
    undo: ExitStack,
    owner: Any,
    name: str,
    wrapper: Callable[..., Any],
    *,
    while_compiling: bool = False,
) -> None:
    """Send the calls that are made under the fake CUDA to `wrapper(usual, ...)`."""
    if (original := inspect.getattr_static(owner, name, None)) is None:
        raise unsupported(f"{owner!r} has no {name}")
    kind = type(original) if isinstance(original, classmethod | staticmethod) else None
    usual = original.__func__ if kind else original

    @functools.wraps(usual)
    def patched(*args: Any, **kwargs: Any) -> Any:
        cuda = None if is_dynamo_compiling() else active_cuda()  # Dynamo traces the usual one.
        if cuda is None or (cuda.is_compiling and not while_compiling):
            return usual(*args, **kwargs)
        return wrapper(usual, *args, **kwargs)

    replace(undo, owner, name, kind(patched) if kind else patched)
    if isinstance(owner, ModuleType) and not while_compiling:
        WRAPPED[owner, name] = usual
        undo.callback(WRAPPED.pop, (owner, name))


@contextmanager
def unwrapped() -> Iterator[None]:
    """Put torch's own functions back, for Dynamo, which lists them by identity and keeps that."""
    with ExitStack() as undo:
        for (module, name), usual in WRAPPED.items():
            undo.callback(vars(module).__setitem__, name, vars(module)[name])
            vars(module)[name] = usual
        yield


def torch_is_asking() -> bool:
    """Return True if the code that called into the fake CUDA is torch's own.

    torch gets the truth. If it were told of a GPU, it would call into CUDA, and remember it.
    """
    names = _calling_frame().f_globals
    module = str(names.get("__name__"))
    if module.startswith(_WRITE_FOR_THE_GPU):
        return getattr(names.get("__spec__"), "_initializing", False)
    is_torch = module == "torch" or module.startswith("torch.")
    return is_torch and not module.startswith(_SEE_THE_GPU)


def caller() -> tuple[str, str]:
    """Return the module and the function that called into the fake CUDA."""
    frame = _calling_frame()
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _calling_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_name in _DISPATCH or frame.f_globals.get("__package__") == __package__
    ):
        frame = frame.f_back
    return frame
