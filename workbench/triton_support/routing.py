"""Send Triton's launches to a function of ours, in place of a GPU.

Triton is patched only while a route is open, and a route holds only for the thread that opened it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from dataclasses import replace as changed
from types import SimpleNamespace
from typing import Any

import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import PTXASError
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from workbench.observation import mark_untimed
from workbench.patches import SharedPatches, replace
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import CannotLaunchError, Launch, Tuning, checked_grid
from workbench.triton_support.specialization import specialize
from workbench.triton_support.targets import CompileError, Target

_tune_and_launch = Autotuner.run
_UNSET_IT = (
    "Triton cannot compile under TRITON_INTERPRET=1. Unset it and restart Python; "
    "the workbench runs kernels on the CPU without it."
)


@dataclass(frozen=True)
class Route:
    """Without a target, only launches whose tensors are all on the CPU take it."""

    target: Target | None
    submit: Callable[[Launch], object]

    def takes(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        return self.target is not None or _devices((*args, *kwargs.values())) == {"cpu"}


_route: ContextVar[Route | None] = ContextVar("route", default=None)


def is_routed() -> bool:
    return _route.get() is not None


@contextmanager
def routed(route: Route) -> Iterator[None]:
    if route.target is not None and triton.knobs.runtime.interpret:
        raise RuntimeError(_UNSET_IT)
    with _patches.applied():
        token = _route.set(route)
        try:
            yield
        finally:
            _route.reset(token)


def _devices(value: Any) -> set[str]:
    if isinstance(value, tuple):
        return set().union(*map(_devices, value))
    return set() if (tensor := tensor_behind(value)) is None else {tensor.device.type}


def _patch(undo: ExitStack) -> None:
    def divert(kind: Any, diverted: Callable[..., Any]) -> None:
        usual = kind.run

        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            route = _route.get()
            if route is not None and route.takes(args, kwargs):
                return diverted(route, kernel, *args, **kwargs)
            return usual(kernel, *args, **kwargs)

        replace(undo, kind, "run", run)

    divert(JITFunction, _launch)
    divert(Autotuner, _choose)
    divert(InterpretedFunction, _interpret)


_patches = SharedPatches(_patch)
_interpret_as_usual = InterpretedFunction.run


def _interpret(route: Route, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel that was defined under TRITON_INTERPRET=1 has no other way to run."""
    if route.target is not None:
        raise RuntimeError(_UNSET_IT)
    mark_untimed("ran in Triton's interpreter")
    return _interpret_as_usual(kernel, *args, **kwargs)


def _launch(route: Route, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kw: Any) -> Any:
    handle = _Handle(Launch(*specialize(kernel, route.target, args, kw)), route)
    if not warmup:
        handle.launch.grid = checked_grid(grid, handle.launch.arguments)
        route.submit(handle.launch)
    return handle


def _choose(route: Route, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch an autotuned kernel untimed: its tuned configuration, or else the first that works.

    Copies of the tuner do the work, so that it still tunes at its first real launch.
    """
    candidates: list[Any] = []
    trial = copy.copy(tuner)
    trial.cache, trial.cache_results = dict(tuner.cache), False
    trial.fn = SimpleNamespace(run=lambda *_, **__: None, fn=tuner.fn)
    trial.pre_hook = lambda *_, **__: None
    trial._bench = lambda *_, config, **__: candidates.append(config) or [0.0]  # type: ignore[func-returns-value]
    _tune_and_launch(trial, *args, **kwargs)
    remaining = candidates or [trial.best_config]
    has_trials = len(remaining) > 1 and not (
        tuner.user_defined_pre_hook or tuner.user_defined_post_hook
    )
    protected = [*tuner.restore_value, *tuner.reset_to_zero] if has_trials else None

    def launch(config: Any, submit: Callable[[Launch], object], others: Sequence[Any] = ()) -> Any:
        def submit_labelled(taken: Launch) -> None:
            taken.tuning = Tuning(list(others), launch, config, protected)
            submit(taken)

        single = copy.copy(tuner)
        single.configs = [config]
        with routed(Route(route.target, submit_labelled)):
            return _tune_and_launch(single, *args, **kwargs)

    while True:
        tuner.best_config = remaining.pop(0)
        try:
            return launch(tuner.best_config, route.submit, remaining)
        except CannotLaunchError:
            continue
        except CompileError as error:
            if not (remaining and rules_out(error)):
                raise


def rules_out(error: CompileError) -> bool:
    """Whether an autotuner would take it for a configuration that does not suit, and go on."""
    return isinstance(error.__cause__, CompileTimeAssertionFailure | PTXASError)


@dataclass
class _Handle:
    """Stands in for a loaded kernel, for launchers that warm up, ask about it and then launch."""

    launch: Launch
    route: Route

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
            (_route.get() or self.route).submit(launch)

        return run

    def _init_handles(self) -> None:
        """There is no device to load the kernel on."""

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """The raw launcher: the grid, then the driver's own values, then the arguments."""
        self[x, y, z](*rest[-len(self.launch.arguments) :])
