"""Read a `triton.autotune` kernel's candidates, hold it to one of them, and write new ones."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner, Config
from triton.runtime.jit import KernelInterface

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")


def is_kernel(value: object) -> bool:
    return isinstance(value, KernelInterface)


def is_config(value: object) -> bool:
    return isinstance(value, Config)


def autotuner_in(kernel: Any) -> Any:
    """It may lie under `triton.heuristics`. None if the kernel is not autotuned."""
    while is_kernel(kernel) and not isinstance(kernel, Autotuner):
        kernel = getattr(kernel, "fn", None)
    return kernel if isinstance(kernel, Autotuner) else None


def as_keywords(configs: Sequence[Any], wanted: Collection[str]) -> list[dict[str, Any]]:
    """An option that all leave at Triton's default is left out, unless it is `wanted`."""
    found = [dict(config.all_kwargs()) for config in configs]
    for option, default in Config({}).all_kwargs().items():
        if option not in wanted and all(x.get(option, default) == default for x in found):
            for keywords in found:
                keywords.pop(option, None)
    return found


def as_config(keywords: Mapping[str, Any]) -> Any:
    """Unstated, `num_stages` stays the backend's choice: on AMD that is not `Config`'s default."""
    options = {"num_stages": None} | {key: keywords[key] for key in _OPTIONS if key in keywords}
    return Config({key: x for key, x in keywords.items() if key not in _OPTIONS}, **options)


def pinned(
    function: Callable[..., Any], kernel: Any, config: Any, must_launch: bool
) -> Callable[..., Any]:
    """`function`, during whose calls the autotuned `kernel` runs `config` and tunes nothing."""
    tuner, keys = autotuner_in(kernel), config.all_kwargs().keys()
    single = copy.copy(tuner)
    single.configs = [config]

    def call(*inputs: Any) -> Any:
        launched = False

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal launched
            launched, tuner.best_config = True, config
            return single.run(*args, **{key: x for key, x in kwargs.items() if key not in keys})

        tuner.run = run
        try:
            output = function(*inputs)
        finally:
            del tuner.run
        if must_launch and not launched:
            raise ValueError(
                "the function neither launched the kernel that space= names, nor takes its "
                "configuration as keywords."
            )
        return output

    return call
