"""Send Triton's launches to the current device, in place of a GPU.

Triton is patched only while a device is attached, and a device holds only for its own thread.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from dataclasses import replace as changed
from types import SimpleNamespace
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from workbench.observation import mark_untimed
from workbench.patches import SharedPatches, replace
from workbench.tensors import tensor_behind
from workbench.triton_support.device import Device, current_device
from workbench.triton_support.driver import made_current
from workbench.triton_support.launch import (
    Launch,
    Tuning,
    checked_grid,
)
from workbench.triton_support.specialization import specialize
from workbench.triton_support.targets import CompileError

_tune_and_launch = Autotuner.run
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


@contextmanager
def _as_tritons_error() -> Iterator[None]:
    """A launch raises what it would on a card. Our explanation becomes a note on that."""
    try:
        yield
    except CompileError as error:
        own = error.__cause__ or error
        own.add_note(str(error).replace(str(own).strip(), "", 1).replace(" \n", " "))
        raise own from own.__cause__


def _devices(value: Any) -> set[str]:
    if isinstance(value, tuple):
        return set().union(*map(_devices, value))
    return set() if (tensor := tensor_behind(value)) is None else {tensor.device.type}


def _patch(undo: ExitStack) -> None:
    def divert(kind: Any, diverted: Callable[..., Any]) -> None:
        usual = kind.run

        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            device = current_device.get()
            if device and (device.is_visible or _devices((*args, *kwargs.values())) == {"cpu"}):
                with nullcontext() if device.traces else _as_tritons_error():
                    return diverted(device, kernel, *args, **kwargs)
            return usual(kernel, *args, **kwargs)

        replace(undo, kind, "run", run)

    divert(JITFunction, _launch)
    divert(Autotuner, _choose)
    divert(InterpretedFunction, _interpret)


_patches = SharedPatches(_patch)
_interpret_as_usual = InterpretedFunction.run


def _interpret(device: Device, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel that was defined under TRITON_INTERPRET=1 has no other way to run."""
    if device.is_visible:
        raise RuntimeError(_UNSET_IT)
    mark_untimed("ran in Triton's interpreter")
    return _interpret_as_usual(kernel, *args, **kwargs)


def _launch(device: Device, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kw: Any) -> Any:
    handle = _Handle(Launch(*specialize(kernel, device.target, args, kw)), device)
    if not warmup:
        handle.launch.grid = checked_grid(grid, handle.launch.arguments)
        device.submit(handle.launch)
    return handle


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

    def prepare(config: Any) -> Launch:
        single = copy.copy(tuner)
        single.configs = [config]
        with attached(device):  # `wb.inspect` asks for the others after its block has ended.
            launch: Launch = _tune_and_launch(single, *args, **kwargs | {"warmup": True}).launch
        launch.tuning, launch.config = tuning, config
        if not kwargs["warmup"]:
            launch.grid = checked_grid(kwargs["grid"], launch.arguments)
        return launch

    protected = [*tuner.restore_value, *tuner.reset_to_zero] if has_trials else None
    key = frozenset(trial.cache.keys() - tuner.cache.keys())
    tuning = Tuning(configs, key, tuner.arg_names, [*args, *kwargs.values()], prepare, protected)
    launch = prepare(configs[0]) if kwargs["warmup"] else device.tune(tuning)
    tuner.best_config = launch.config
    return _Handle(launch, device)


def _stop(*_args: Any, **_kwargs: Any) -> None:
    raise StopIteration


@dataclass
class _Handle:
    """It acts as a loaded kernel, for launchers that warm up, ask about it and then launch."""

    launch: Launch
    device: Device

    @property
    def n_regs(self) -> int:
        return self.launch.kernel.usage[0]

    @property
    def n_spills(self) -> int:
        return self.launch.kernel.usage[1] // 4

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.launch.compiled, name)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def run(*args: Any, stream: object = None) -> None:
            names = list(self.launch.arguments)
            if len(args) != len(names):
                raise TypeError(
                    f"{self.launch.kernel.name} takes {len(names)} arguments, constants too, "
                    f"and got {len(args)}."
                )
            arguments = dict(zip(names, args, strict=True))
            launch = changed(self.launch, arguments=arguments, grid=checked_grid(grid, arguments))
            (current_device.get() or self.device).submit(launch)

        return run

    def _init_handles(self) -> None:
        """There is no device to load the kernel on."""

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """The raw launcher: the grid, then the driver's own values, then the arguments."""
        self[x, y, z](*rest[-len(self.launch.arguments) :])
