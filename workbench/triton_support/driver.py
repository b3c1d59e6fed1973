"""Triton's driver and timers, which answer for the device that is current in this thread."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.testing
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import DriverConfig

from workbench.patches import SharedPatches, replace
from workbench.triton_support.device import Device, current_device, visible_device
from workbench.triton_support.targets import Target


def gpu_target(target: Target) -> Any:
    return GPUTarget(target.backend, target.arch, target.warp_size)


def current_architecture() -> tuple[int | str, int]:
    """The architecture and warp size that a launch would now be compiled for."""
    target = triton.runtime.driver.active.get_current_target()
    return target.arch, target.warp_size


@contextmanager
def made_current(device: Device) -> Iterator[None]:
    with _patches.applied():
        token = current_device.set(device)
        try:
            yield
        finally:
            current_device.reset(token)


def describing(target: Target) -> AbstractContextManager[None]:
    """Make the driver describe `target`, as it must while a kernel is compiled for it."""
    is_so = (device := visible_device()) is not None and device.target is target
    return nullcontext() if is_so else made_current(Device(target))


def _active(usual: Callable[[Any], Any], config: Any) -> Any:
    if device := visible_device():
        return _Driver(device)
    try:
        return usual(config)
    except RuntimeError as error:
        if current_device.get():
            raise
        raise RuntimeError(
            f"{error} An emulated GPU is open, but it takes only the launches of the thread that "
            "opened it. Launch from that thread, or open `with wb.emulate():` in this one."
        ) from None


class _Driver:
    def __init__(self, device: Device) -> None:
        self._target, self._on_query, self.utils = device.target, device.note_query, self

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Inductor builds the vendor's driver unless this passes for it."""
        return backends["nvidia" if self._target.is_nvidia else "amd"].driver

    def get_current_target(self) -> Any:
        self._on_query()
        return gpu_target(self._target)

    def get_device_properties(self, _device: object = None) -> dict[str, Any]:
        self._on_query()
        target = self._target
        properties: dict[str, Any] = {
            "max_shared_mem": target.shared_bytes,
            "max_num_regs": target.registers_per_multiprocessor,
            "multiprocessor_count": target.multiprocessors,
            "warpSize": target.warp_size,
            "sm_clock_rate": target.clock_mhz * 1000,
            "mem_clock_rate": target.memory_clock_khz,
            "mem_bus_width": target.memory_bus_bits,
        }
        if not target.is_nvidia:
            properties["arch"] = target.arch
            properties["max_threads_per_sm"] = target.threads_per_multiprocessor
        return properties

    def get_device_capability(self, _device: object = None) -> tuple[int, int]:
        self._on_query()
        return self._target.capability

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, _device: object) -> None:
        """There is only one."""

    def get_current_stream(self, _device: object = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., Any]:
        return _call_untimed

    def get_device_interface(self) -> Any:
        """A `do_bench` that was imported earlier uses this. NaN would stop it, and inf is brief."""
        event = SimpleNamespace(record=lambda: None, elapsed_time=lambda _end: math.inf)
        return SimpleNamespace(synchronize=lambda: None, Event=lambda **_: event)

    def get_empty_cache_for_benchmark(self) -> None:
        """There is no cache to flush."""

    def clear_cache(self, _cache: object) -> None:
        """There is no cache to clear."""


def _call_untimed(fn: Callable[[], object], *_args: Any, **options: Any) -> Any:
    """Emulated time is no measurement, so a benchmark makes one call and gets NaN."""
    fn()
    if len(quantiles := options.get("quantiles") or ()) > 1:
        return [math.nan] * len(quantiles)
    return [math.nan] if options.get("return_mode") == "all" else math.nan


def _replay_untimed(fn: Callable[[], object], *args: Any, **options: Any) -> Any:
    """Warm up, capture and replay once, so that what a capture refuses is refused."""
    fn()
    for tensor in options.get("grad_to_none") or ():
        tensor.grad = None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fn()
    return _call_untimed(graph.replay, *args, **options)


def _untimed(usual: Callable[..., Any], untimed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(usual)
    def bench(*args: Any, **kwargs: Any) -> Any:
        return (untimed if visible_device() else usual)(*args, **kwargs)

    return bench


def _patch(undo: ExitStack) -> None:
    usual = DriverConfig.active.fget
    replace(undo, DriverConfig, "active", property(functools.partial(_active, usual)))
    for name, untimed in (("do_bench", _call_untimed), ("do_bench_cudagraph", _replay_untimed)):
        replace(undo, triton.testing, name, _untimed(getattr(triton.testing, name), untimed))


_patches = SharedPatches(_patch)
