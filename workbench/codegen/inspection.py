"""`wb.inspect`: call a function, and collect the compiled code of what it launches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.arguments import require_choice
from workbench.codegen.code import Inspection
from workbench.emulator import emulating_cpu_launches
from workbench.observation import observe
from workbench.triton_support import require_triton, targets

if TYPE_CHECKING:
    import torch

TARGETS = (*targets.TARGETS, "cpu")


class NoLaunchError(ValueError):
    """The inspected function launched no kernel of the target's kind."""


def inspect(
    function: Callable[..., object], /, *args: Any, target: str = "sm_90", **kwargs: Any
) -> Inspection:
    """Show the code that `function(*args, **kwargs)` launches, an entry a launch.

    For a GPU target, it sees that GPU as under `wb.emulate`, and its Triton kernels are compiled.
    The tensors may be on any device, `meta` too, and stay as they were. For `"cpu"`, its Numba
    functions do run.
    """
    check_call("inspect", function, target)
    call = partial(function, *args, **kwargs)
    found = _on_cpu(call) if target == "cpu" else _on_gpu(call, target)
    if not found:
        name = getattr(function, "__name__", type(function).__name__)
        advice = (
            "called no Numba function; for Triton kernels, pass a GPU target such as 'sm_90'"
            if target == "cpu"
            else "launched no Triton kernel; for a Numba function, pass target='cpu'"
        )
        raise NoLaunchError(f"function = {name} {advice}.")
    return found


def check_call(tool: str, function: object, target: str) -> None:
    require_choice("target", target, TARGETS)
    if hasattr(function, "arg_names") and hasattr(function, "run"):
        raise TypeError("function is a bare Triton kernel; pass kernel[grid], or its launcher.")
    if not callable(function):
        raise TypeError(
            f"function is a {type(function).__name__}, which cannot be called; "
            f"write wb.{tool}(function, *arguments)."
        )


def device_target(device: torch.device | str) -> str:
    """The name of a device's architecture, as `inspect` takes it."""
    import torch

    if torch.device(device).type != "cuda":
        return "cpu"
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def _on_cpu(call: Callable[[], object]) -> Inspection:
    from workbench.codegen.cpu_code import record_cpu_code

    with observe(), emulating_cpu_launches():  # or a Triton launch would fail for want of a driver
        return Inspection(record_cpu_code(call))


def _on_gpu(call: partial[object], target: str) -> Inspection:
    require_triton()
    from workbench.codegen.gpu_code import GpuCode
    from workbench.emulator.overflow import known_integers
    from workbench.emulator.tracing import trace_launches

    given = (*call.args, *call.keywords.values())
    launches = trace_launches(call, given, targets.TARGETS[target])
    known = known_integers(launches, given)
    found = Inspection(GpuCode(launch, known) for launch in launches)
    found._for_target = partial(_on_gpu, call)
    return found
