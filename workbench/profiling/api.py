"""`wb.profile`: call a function, and say what each line of its kernels costs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from workbench.arguments import as_integer
from workbench.codegen.inspection import check_call
from workbench.emulator import current_options, current_target
from workbench.profiling.result import Profile
from workbench.triton_support import require_triton
from workbench.triton_support.targets import DEFAULT_TARGET, find_target


def profile(
    function: Callable[..., object],
    /,
    *inputs: Any,
    target: str | None = None,
    programs: int | None = None,
    **keywords: Any,
) -> Profile:
    """Say what each line costs in the kernels that `function(*inputs, **keywords)` launches.

    target: a GPU, for Triton's kernels, or "cpu", for Numba's. By default it is that of the
        enclosing `wb.emulate` block, or else sm_90.
    programs: on a GPU, count only so many programs of each launch, and scale the counts. By default
        a small launch is counted whole, and a large one is sampled.

    For a GPU, the tensors may be on any device, `meta` too, and stay as they were.
    """
    target = (current_target() or DEFAULT_TARGET.name) if target is None else target
    check_call("profile", function, target)
    if programs is not None and (programs := as_integer("programs", programs)) < 2:
        raise ValueError(f"programs = {programs} is too few; pass 2 or more, or None.")

    call = partial(function, *inputs, **keywords)
    if target == "cpu":
        if programs is not None:
            raise ValueError(f"programs = {programs} is for a GPU target; leave it out for 'cpu'.")
        return _on_cpu(call)
    if programs is None and (enclosing := current_options()):
        programs = enclosing.programs
    return _on_gpu(call, target, programs)


def _on_cpu(call: partial[object]) -> Profile:
    from workbench.profiling.on_cpu import profile_on_cpu

    return profile_on_cpu(call, getattr(call.func, "__name__", type(call.func).__name__))


def _on_gpu(call: partial[object], target: str, programs: int | None) -> Profile:
    require_triton()
    from workbench.profiling.gpu import profile_launches

    return profile_launches(call, find_target(target), programs)
