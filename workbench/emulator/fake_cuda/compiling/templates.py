"""The candidates of `max-autotune` become configurations of one launch, since none can be timed.

Each Triton candidate is written out in full, with the operations that are fused into it, and the
calls follow each other. `triton_support.inductor` gathers them, and the device chooses.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from workbench.emulator.fake_cuda.context import wrap
from workbench.patches import replace
from workbench.triton_support.inductor import CANDIDATE

_CANDIDATES = "workbench_candidates"


def patch_choice(undo: ExitStack, module: Any) -> None:
    wrap(undo, module.AlgorithmSelectorCache, "__call__", _choose, while_compiling=True)


def patch_code(undo: ExitStack, module: Any) -> None:
    wrap(undo, module.SIMDScheduling, "codegen_template", _write, while_compiling=True)


def _choose(
    usual: Callable[..., Any],
    cache: Any,
    name: str,
    choices: list[Any],
    inputs: Any,
    layout: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A library's kernel is chosen only where there is no Triton one to check."""
    kinds = torch._inductor.select_algorithm
    if layout.device.type != "cuda":
        return usual(cache, name, choices, inputs, layout, *args, **kwargs)
    for keep in cache.preprocessing_fns:
        choices = keep(choices)
    in_triton = [x for x in choices if isinstance(x, kinds.TritonTemplateCaller)]
    others = sorted(choices, key=lambda x: not isinstance(x, kinds.ExternKernelCaller))
    if len(in_triton) > 1:
        setattr(in_triton[0].make_kernel_render, _CANDIDATES, in_triton)
    return usual(cache, name, (in_triton or others)[:1], inputs, layout, *args, **kwargs)


def _write(usual: Callable[..., Any], scheduling: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    template, graph = node.node, torch._inductor.virtualized.V.graph
    candidates = getattr(template.make_kernel_render, _CANDIDATES, None)
    if candidates is None or kwargs.get("only_gen_src_code"):
        return usual(scheduling, node, *args, **kwargs)
    for index, candidate in enumerate(candidates):
        with ExitStack() as undo:
            is_last = index == len(candidates) - 1
            if not is_last:  # The next candidate must find the buffers as this one did.
                replace(undo, scheduling, "free_buffers_in_scheduler", lambda: None)
                for name in ("removed_buffers", "inplaced_to_remove"):
                    replace(undo, graph, name, getattr(graph, name).copy())
            render = partial(_marked, candidate.make_kernel_render, is_last)
            replace(undo, template, "make_kernel_render", render)
            usual(scheduling, node, *args, **kwargs)
    return None


def _marked(make: Callable[..., Any], is_last: bool, *args: Any, **kwargs: Any) -> Any:
    kernel, render = make(*args, **kwargs)
    settings = {name: x for name, x in kernel.meta.items() if type(x) in (bool, int)}
    common = kernel.inductor_meta_common() | {CANDIDATE: (settings, is_last)}
    kernel.inductor_meta_common = lambda: common
    return kernel, render
