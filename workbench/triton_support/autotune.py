"""Read a `triton.autotune` kernel's candidates, hold it to one of them, and write new ones."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner, Config
from triton.runtime.jit import KernelInterface

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_DEFAULTS = Config({}).all_kwargs()


def is_kernel(value: object) -> bool:
    return isinstance(value, KernelInterface)


def is_config(value: object) -> bool:
    return isinstance(value, Config)


def autotuner_in(kernel: Any) -> Any:
    """It may lie under `triton.heuristics`. None if the kernel is not autotuned."""
    while is_kernel(kernel) and not isinstance(kernel, Autotuner):
        kernel = getattr(kernel, "fn", None)
    return kernel if isinstance(kernel, Autotuner) else None


def name_of_kernel(kernel: Any) -> str:
    function = _innermost(kernel).fn
    return f"{function.__module__}.{function.__qualname__}"


def as_keywords(configs: Sequence[Any], wanted: Collection[str]) -> list[dict[str, Any]]:
    """An option that all leave at Triton's default is left out, unless it is `wanted`."""
    found = [dict(config.all_kwargs()) for config in configs]
    for option, default in _DEFAULTS.items():
        if option not in wanted and all(x.get(option, default) == default for x in found):
            for keywords in found:
                keywords.pop(option, None)
    return found


def as_config(keywords: Mapping[str, Any]) -> Any:
    """Unstated, `num_stages` stays the backend's choice: on AMD that is not `Config`'s default."""
    options = {"num_stages": None} | {key: keywords[key] for key in _OPTIONS if key in keywords}
    return Config({key: x for key, x in keywords.items() if key not in _OPTIONS}, **options)


def pinned(function: Callable[..., Any], kernel: Any, config: Any) -> Callable[..., Any]:
    """`function`, during whose calls the autotuned `kernel` runs `config` and tunes nothing.

    A call that does not launch it so, through the tuner or past it, has checked nothing: it raises.
    """
    tuner, bare, wanted = autotuner_in(kernel), _innermost(kernel), config.all_kwargs()
    single = copy.copy(tuner)
    single.configs = [config]
    launched, instead = False, ""

    def run_tuned(*args: Any, **kwargs: Any) -> Any:
        nonlocal launched
        launched, tuner.best_config = True, config
        return single.run(*args, **{key: x for key, x in kwargs.items() if key not in wanted})

    def run_bare(*args: Any, **kwargs: Any) -> Any:
        nonlocal launched, instead
        if not launched:
            given = _DEFAULTS | _defaults(bare) | dict(zip(bare.arg_names, args, strict=False))
            given |= kwargs
            others = [f"{key}={given.get(key)}" for key in wanted if given.get(key) != wanted[key]]
            launched, instead = not others, ", ".join(others)
        return type(bare).run(bare, *args, **kwargs)

    def call(*inputs: Any) -> Any:
        nonlocal launched, instead
        launched, instead = False, ""
        tuner.run, bare.run = run_tuned, run_bare
        try:
            output = function(*inputs)
        finally:
            del tuner.run, bare.run
        if launched:
            return output
        if instead:
            raise ValueError(
                f"the function launched {bare.fn.__name__} past its tuner, with {instead}; pass on "
                "the whole configuration, or launch the autotuned kernel."
            )
        raise ValueError(
            f"the function did not launch {bare.fn.__name__}, which space= names (a backward "
            "pass does not count). To try its candidates on another kernel, pass its .configs."
        )

    return call


def _innermost(kernel: Any) -> Any:
    while is_kernel(getattr(kernel, "fn", None)):
        kernel = kernel.fn
    return kernel


def _defaults(bare: Any) -> dict[str, Any]:
    return {each.name: each.default for each in getattr(bare, "params", ()) if each.has_default}
