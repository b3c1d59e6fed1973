"""Take the launches of Inductor's kernels, whose tuner compiles and launches past Triton's.

Inductor's own code compiles a configuration and works out its grid, and only when it is wanted.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton

from workbench.patches import replace
from workbench.triton_support import launcher
from workbench.triton_support.caches import keeping_the_folder
from workbench.triton_support.device import Device, visible_device
from workbench.triton_support.errors import compiling
from workbench.triton_support.launch import Launch, Tuning
from workbench.triton_support.routing import attached

CANDIDATE = "workbench_candidate"
"""This key of a kernel's metadata marks it as one of several candidates for one operation. It gives
the candidate's settings, and whether it is the last of them."""

_WORKSPACES = ("ws_ptr", "sem_ptr")
_LAUNCHERS = "_workbench_launchers"


@dataclass
class _Call:
    tuner: Any
    config: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_gathered: ContextVar[tuple[tuple[Any, _Call], ...]] = ContextVar("gathered", default=())


def patch(undo: ExitStack, heuristics: Any) -> None:
    def divert(kind: Any, name: str, diverted: Callable[..., Any]) -> None:
        usual = getattr(kind, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            if device := visible_device():
                return diverted(device, usual, *args, **kwargs)
            return usual(*args, **kwargs)

        replace(undo, kind, name, method)

    divert(heuristics.CachingAutotuner, "__init__", _make)
    divert(heuristics.CachingAutotuner, "precompile", _nothing)
    divert(heuristics.CachingAutotuner, "run", _run)
    divert(heuristics.StaticTritonCompileResult, "can_statically_launch", _nothing)
    divert(heuristics, "check_autotune_cache", _all_configs)


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    """Nothing is compiled ahead, and nothing is launched through Inductor's C++."""


def _all_configs(_device: Device, _usual: Any, configs: Any, *_args: Any, **_kwargs: Any) -> Any:
    """No choice is read from the cache of a real card's tunings, and none is saved there."""
    return configs, None, {}


def _make(_device: Device, usual: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with keeping_the_folder():
        usual(*args, **kwargs)


def _run(device: Device, _usual: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("benchmark_run", None)
    configs = tuner.configs or [result.config for result in tuner.compile_results]
    settings, is_last = tuner.inductor_meta.get(CANDIDATE, ({}, True))
    calls = dict(_gathered.get()) if settings else {}
    for config in configs:
        shown = copy.copy(config)
        shown.kwargs = config.kwargs | settings
        calls[shown] = _Call(tuner, config, args, kwargs)
    _gathered.set(() if is_last else tuple(calls.items()))
    if is_last:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        names = {*tuner.fn.arg_names, *settings}
        scratch = [name for name in names if name.startswith(_WORKSPACES)]

        def prepare(config: Any) -> Launch:
            return _launch(device, calls[config])

        key = frozenset(call.tuner for call in calls.values())
        device.tune(Tuning(list(calls), key, names, list(args), prepare, None, scratch))


def _launch(device: Device, call: _Call) -> Launch:
    launchers = vars(call.tuner).setdefault(_LAUNCHERS, {})
    key = device.target, call.config
    with attached(device), launcher.holding() as launches:
        if key not in launchers:
            launchers[key] = _compiled(device, call.tuner, call.config).make_launcher()
        launchers[key](*call.args, **call.kwargs)
    return launches[0]


def _compiled(device: Device, tuner: Any, config: Any) -> Any:
    """Saved code names the card that it was written for, and is compiled for the target."""
    target = device.target
    if tuner.fn.fn is None:  # A worker process has compiled it for a real GPU.
        tuner.fn = tuner._reload_kernel().fn
    tuner, state = object.__new__(type(tuner)), vars(tuner)
    vars(tuner).update(state)
    tuner.device_props = tuner.device_props._replace(
        type=target.backend, cc=target.arch, warp_size=target.warp_size
    )
    with compiling(tuner.fn.__name__, target):
        return tuner._precompile_config(config)
