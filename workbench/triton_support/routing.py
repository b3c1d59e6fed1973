"""Send Triton's launches to the current device, in place of a GPU.

Triton's own code specializes, compiles and caches a kernel, and calls its hooks. `launcher` then
takes the launch. Only an autotuner is replaced, since there is nothing to time.
Triton is patched only while a device is attached, and a device holds only for its own thread.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import triton
from triton.compiler import CompiledKernel
from triton.runtime._async_compile import AsyncCompileMode
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from workbench.observation import mark_untimed
from workbench.patches import SharedPatches, replace
from workbench.tensors import tensor_behind
from workbench.triton_support import caches, launcher
from workbench.triton_support.device import Device, current_device, visible_device
from workbench.triton_support.driver import describing, made_current
from workbench.triton_support.errors import compiling
from workbench.triton_support.launch import Launch, Tuning, checked_grid

_compile_and_launch, _tune_and_launch = JITFunction.run, Autotuner.run
_compile_as_usual = JITFunction._do_compile
_submit_as_usual, _interpret_as_usual = AsyncCompileMode.submit, InterpretedFunction.run
_UNSET_IT = (
    "Triton cannot compile under TRITON_INTERPRET=1. Unset it and restart Python; "
    "the workbench runs kernels on the CPU without it."
)


@contextmanager
def attached(device: Device) -> Iterator[None]:
    if device.is_visible and triton.knobs.runtime.interpret:
        raise RuntimeError(_UNSET_IT)
    with _patches.applied(), made_current(device):
        yield


def _devices(value: Any) -> set[str]:
    if isinstance(value, tuple):
        return set().union(*map(_devices, value))
    return set() if (tensor := tensor_behind(value)) is None else {tensor.device.type}


def divert(undo: ExitStack, kind: Any, diverted: Callable[..., Any], name: str = "run") -> None:
    """Send a method's calls to `diverted(device, ...)`, where the current device takes them."""
    usual = getattr(kind, name)

    def method(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = current_device.get()
        if device and (device.is_visible or _devices((*args, *kwargs.values())) == {"cpu"}):
            return diverted(device, kernel, *args, **kwargs)
        return usual(kernel, *args, **kwargs)

    replace(undo, kind, name, method)


def _patch(undo: ExitStack) -> None:
    caches.patch(undo)
    launcher.patch(undo)
    divert(undo, JITFunction, _launch)
    divert(undo, Autotuner, _choose)
    divert(undo, InterpretedFunction, _interpret)
    divert(undo, AsyncCompileMode, _compile_in_a_thread, "submit")
    replace(undo, JITFunction, "_do_compile", _compile)


_patches = SharedPatches(_patch)


def _compile(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    if (device := visible_device()) is None:
        return _compile_as_usual(kernel, *args, **kwargs)
    with compiling(kernel.__name__, device.target):
        compiled = _compile_as_usual(kernel, *args, **kwargs)
    if isinstance(compiled, CompiledKernel):  # A hook may skip it, or a thread be at work on it.
        launcher.adopted(compiled, device.target)
    return compiled


def _compile_in_a_thread(device: Device, mode: Any, key: str, work: Any, finish: Any) -> Any:
    def for_the_target() -> Any:
        with describing(device.target):  # `tl.target_info` asks the driver.
            return work()

    return _submit_as_usual(mode, key, for_the_target, finish)


def _interpret(device: Device, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel that was defined under TRITON_INTERPRET=1 has no other way to run."""
    if device.is_visible:
        raise RuntimeError(_UNSET_IT)
    mark_untimed("ran in Triton's interpreter")
    return _interpret_as_usual(kernel, *args, **kwargs)


@dataclass
class _Grid:
    """A grid that checks its sizes. An autotuner's keeps the launch, for the device to choose."""

    given: Any
    keeps: bool = False
    launch: Launch | None = None

    def __call__(self, arguments: dict[str, Any]) -> Any:
        checked_grid(sizes := self.given(arguments) if callable(self.given) else self.given)
        return sizes


class _Skipped(Exception):
    """A `jit_cache_hook` has told Triton not to compile a kernel, and so not to launch it."""


def _launch(device: Device, kernel: Any, /, *args: Any, grid: Any, **kwargs: Any) -> Any:
    grid = grid if isinstance(grid, _Grid) else _Grid(grid)
    with describing(device.target), launcher.holding() as launches:
        compiled = _compile_and_launch(kernel, *args, grid=grid, **kwargs)
    if grid.keeps and launches:
        grid.launch = launches.pop()
    for launch in launches:
        device.submit(launch)
    return compiled


def _choose(device: Device, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch an autotuned kernel untimed, in the configuration that the device chooses.

    Copies of the tuner do the work, so that it still tunes at its first real launch.
    """
    candidates: list[Any] = []
    trial = copy.copy(tuner)
    trial.cache, trial.cache_results = dict(tuner.cache), False
    trial.fn = SimpleNamespace(run=lambda *_, **__: None, fn=tuner.fn)
    trial.pre_hook = _stop  # It is called once the candidates are known, and before any hook.
    trial._bench = lambda *_, config, **__: candidates.append(config) or [0.0]  # type: ignore[func-returns-value]
    with suppress(StopIteration):
        _tune_and_launch(trial, *args, **kwargs)
    configs = candidates or [trial.best_config]
    has_trials = len(configs) > 1 and not (
        tuner.user_defined_pre_hook or tuner.user_defined_post_hook
    )

    def run(config: Any, grid: Any) -> Any:
        single = copy.copy(tuner)
        single.configs = [config]
        with attached(device):  # `wb.inspect` asks for the others after its block has ended.
            return _tune_and_launch(single, *args, **kwargs | {"grid": grid})

    def prepare(config: Any) -> Launch:
        run(config, grid := _Grid(kwargs["grid"], keeps=True))
        if grid.launch is None:
            raise _Skipped
        return grid.launch

    if kwargs["warmup"]:
        tuner.best_config = configs[0]
        return run(configs[0], kwargs["grid"])
    protected = [*tuner.restore_value, *tuner.reset_to_zero] if has_trials else None
    key = frozenset(trial.cache.keys() - tuner.cache.keys())
    tuning = Tuning(configs, key, tuner.arg_names, [*args, *kwargs.values()], prepare, protected)
    with suppress(_Skipped):
        launch = device.tune(tuning)
        tuner.best_config = launch.config
        return launch.compiled
    return None


def _stop(*_args: Any, **_kwargs: Any) -> None:
    raise StopIteration
