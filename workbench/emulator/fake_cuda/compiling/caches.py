"""What the compilers remember of the GPU is renewed whenever a block begins or ends."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch

from workbench.triton_support.targets import Target

_KEEP_ANSWERS = (
    *("torch.utils._triton", "torch._inductor.utils", "torch._inductor.comm_analysis"),
    *("torch._inductor.kernel.mm", "torch._inductor.codegen.cuda.cuda_env"),
    *("helion._compat", "helion._hardware"),
)
"""The cached functions of these modules ask about the GPU."""

compiled_for: weakref.WeakKeyDictionary[CodeType, Target] = weakref.WeakKeyDictionary()
"""The functions that Dynamo has compiled in a block."""

_blocks: dict[object, Target] = {}
"""The target of each open block, the innermost last."""
_vendor = ExitStack()
"""It undoes what `refresh` has set for the target's vendor."""


@contextmanager
def for_target(target: Target) -> Iterator[None]:
    """Guards keep Dynamo from using another target's code, but that code would still count
    toward its limit on recompiling. So it is dropped, unless a block around this one uses it."""
    for code in [
        code for code, its in compiled_for.items() if its not in (target, *_blocks.values())
    ]:
        torch._C._dynamo.eval_frame.reset_code(code)
        del compiled_for[code]
    _blocks[block := object()] = target
    refresh()
    try:
        yield
    finally:
        del _blocks[block]
        refresh()


def refresh() -> None:
    _vendor.close()
    for module in filter(None, map(sys.modules.get, _KEEP_ANSWERS)):
        for member in list(vars(module).values()):
            if type(member).__name__ == "_lru_cache_wrapper":
                member.cache_clear()
    target = next(reversed(_blocks.values()), None)
    if hints := _finished("torch._inductor.runtime.hints", "DeviceProperties"):
        hints.DeviceProperties.create.cache_clear()
        if target and _has_other_vendor(target):
            _set(hints.TRITON_MAX_BLOCK, "X", 4096 if target.is_nvidia else 8192)
    if choices := _finished("torch._inductor.choices", "InductorChoices"):
        _renew_heuristics(choices, target)


def register_amd_heuristics(_undo: ExitStack, module: Any) -> None:
    """From torch 2.14, only a ROCm build registers the block sizes of AMD's pointwise kernels and
    reductions. They are looked up by the type of device, so they can stay after the block."""
    if not vars(torch.version)["hip"]:
        register = module.register_codegen_heuristic
        register("pointwise", "hip")(module.pointwise.ROCmPointwiseHeuristic)
        register("reduction", "hip")(module.reduction.ROCmReductionHeuristic)


def _renew_heuristics(choices: Any, target: Target | None) -> None:
    """Inductor registers one vendor's heuristics for its templates, by the build of torch.

    Their modules move between versions of torch, so they are found through one that uses them.
    """
    registry = sys.modules[choices.get_template_heuristic.__module__]
    heuristics = sys.modules[choices.ROCmConfigHeuristic.__module__]
    registry._HEURISTIC_CACHE.clear()
    heuristics.BaseHeuristicSingleton._instances.clear()
    if target and _has_other_vendor(target):
        built, wanted = ("ROCm", "CUDA") if target.is_nvidia else ("CUDA", "ROCm")
        table = registry._TEMPLATE_HEURISTIC_REGISTRY
        for key, kind in list(table.items()):
            _set(table, key, getattr(heuristics, kind.__name__.replace(built, wanted), kind))


def _has_other_vendor(target: Target) -> bool:
    return target.is_nvidia == bool(vars(torch.version)["hip"])


def _finished(module: str, member: str) -> Any:
    return found if hasattr(found := sys.modules.get(module), member) else None


def _set(table: dict[Any, Any], key: object, value: object) -> None:
    _vendor.callback(table.__setitem__, key, table[key])
    table[key] = value
