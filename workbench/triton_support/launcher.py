"""Load a `CompiledKernel` on the current device, and take its launches.

Every caller crosses this seam: `kernel[grid](...)`, `compiled[grid](...)` and `compiled.run(...)`.
Triton's `module` stays None, so outside a block a real driver can still load the same kernel.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import FrameType
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from workbench.patches import replace
from workbench.triton_support.device import Device, current_device
from workbench.triton_support.driver import gpu_target
from workbench.triton_support.launch import Launch, checked_grid
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import Target

_KERNEL, _LOADED = "_workbench_kernel", "_workbench_loaded"
_held: ContextVar[list[Launch] | None] = ContextVar("held", default=None)


def patch(undo: ExitStack) -> None:
    load, launcher, bind = (
        CompiledKernel._init_handles,
        CompiledKernel.run.fget,
        CompiledKernel.__getitem__,
    )

    def init_handles(compiled: Any) -> None:
        if device := _device_for(compiled):
            _load(compiled, device.target)
        else:
            load(compiled)

    def run(compiled: Any) -> Any:
        if device := _device_for(compiled):
            return partial(_launch, _load(compiled, device.target))
        return launcher(compiled)

    def with_grid(compiled: Any, grid: Any) -> Any:
        runner = bind(compiled, grid)  # Without a stream it would ask the driver for one.
        return partial(runner, stream=0) if _device_for(compiled) else runner

    replace(undo, CompiledKernel, "_init_handles", init_handles)
    replace(undo, CompiledKernel, "run", property(run))
    replace(undo, CompiledKernel, "__getitem__", with_grid)


@contextmanager
def holding() -> Iterator[list[Launch]]:
    """Collect the launches of a block, in place of submitting them."""
    launches: list[Launch] = []
    token = _held.set(launches)
    try:
        yield launches
    finally:
        _held.reset(token)


def adopted(compiled: Any, target: Target) -> Specialization:
    """Our view of a compiled kernel. The kernel gets the figures that a driver would give it."""
    kernel: Specialization | None = vars(compiled).get(_KERNEL)
    if kernel is None or kernel.target is not target:
        if (theirs := compiled.metadata.target) != gpu_target(target):
            raise RuntimeError(
                f"{compiled.name} was compiled for {theirs.backend} {theirs.arch}, so "
                f"{target.name} cannot load it; compile it in the block that launches it."
            )
        vars(compiled)[_KERNEL] = kernel = Specialization(compiled, target)
        compiled.n_regs, compiled.n_spills = kernel.usage[0], kernel.usage[1] // 4
        compiled.n_max_threads = target.max_threads
    return kernel


def raise_if_expected(kernel: Specialization) -> None:
    """Raise `OutOfResources` as a card does, if a caller is ready for it.

    Code that falls back to a smaller kernel needs that error. Other code is better served by a
    `cannot_launch` finding, after which the launch still runs and is checked.
    """
    needs, target = kernel.compiled.metadata, kernel.target
    for amounts in (
        (needs.shared, target.shared_bytes, "shared memory"),
        (getattr(needs, "tmem_size", 0) or 0, target.tensor_memory_columns, "tensor memory"),
        (needs.num_warps * target.warp_size, target.max_threads, "threads"),
    ):
        if amounts[0] > amounts[1] and _a_caller_names(OutOfResources):
            raise OutOfResources(*amounts)


def _a_caller_names(error: Callable[..., Exception]) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        is_ours = frame.f_globals.get("__package__") == __package__
        if error.__name__ in frame.f_code.co_names and not is_ours:
            return True
        frame = frame.f_back
    return False


def _device_for(compiled: Any) -> Device | None:
    """A device for CPU tensors leaves a real GPU's kernels alone."""
    device = current_device.get()
    return device if device and (device.is_visible or _KERNEL in vars(compiled)) else None


def _load(compiled: Any, target: Target) -> Specialization:
    kernel = adopted(compiled, target)
    if _held.get() is None:
        raise_if_expected(kernel)
    if not vars(compiled).get(_LOADED):
        vars(compiled)[_LOADED] = True
        for hook in (knobs.runtime.kernel_load_start_hook, knobs.runtime.kernel_load_end_hook):
            if hook is not None:
                hook(None, None, compiled.name, compiled.metadata_group, compiled.hash)
    return kernel


def _launch(kernel: Specialization, x: int, y: int, z: int, *rest: Any) -> None:
    """It is called as the vendors' launchers are."""
    _stream, _function, _packed_metadata, metadata, enter, leave, *values = rest
    arguments, grid = kernel.bound(tuple(values)), checked_grid((x, y, z))
    launch = Launch(kernel, arguments, grid, hooks=(metadata, enter, leave))
    if (held := _held.get()) is not None:
        held.append(launch)
    elif device := current_device.get():
        adopted(kernel.compiled, device.target)  # A launcher may have been kept from another block.
        device.submit(launch)
    else:
        raise RuntimeError(f"{kernel.name} was loaded on an emulated GPU, whose block has ended.")
