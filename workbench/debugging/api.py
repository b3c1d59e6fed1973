"""Run a function on the virtual GPU, with a tracer watching."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from workbench.arguments import as_integer
from workbench.debugging.result import Trace
from workbench.emulator import EmulationError, Findings, current_target, suspended
from workbench.experiment import emulated, operands, torch_settings
from workbench.experiment.definition import Definition
from workbench.experiment.gate.outputs import named_inputs
from workbench.notebook_host import Remark, name_of, tell_report
from workbench.observation import observe
from workbench.triton_support import require_triton
from workbench.triton_support.targets import DEFAULT_TARGET

if TYPE_CHECKING:
    from workbench.emulator.debugging import Origin, Tracer
    from workbench.emulator.debugging.recording import Visit

Program = tuple[int, ...]
_FIRST = (0, 0, 0)


def trace(
    function: Callable[..., Any],
    *inputs: Any,
    target: str | None = None,
    kernel: str | Callable[..., Any] | None = None,
    program: int | Sequence[int] | None = None,
    max_bytes: int = 64 << 20,
) -> Trace:
    """Call `function(*inputs)` on an emulated GPU, and record one program of each launch.

    target: by default that of the enclosing `wb.emulate` block, or else sm_90.
    kernel: record only this kernel's launches. Pass it, or its name.
    program: its ids, such as 3 or (3, 1). By default it is the program that made the first inf or
        NaN in that program's launch, which takes a second call, and the first program elsewhere.
    max_bytes: past this, the middle of the longest loops is dropped.

    The function gets copies of the inputs, placed as by `wb.assert_matches`.
    """
    require_triton()
    if hasattr(function, "arg_names"):
        raise TypeError(
            "function is a Triton kernel; pass the Python function that launches it, such as "
            "lambda x, out: kernel[grid](x, out)."
        )
    target = target or current_target() or DEFAULT_TARGET.name
    if not callable(function):
        raise TypeError(f"function is of type {type(function).__name__}; pass a function.")
    if (max_bytes := as_integer("max_bytes", max_bytes)) <= 0:
        raise ValueError(f"max_bytes = {max_bytes} leaves no room; pass a positive number.")
    choice = _Choice(_kernel_name(kernel), _program_ids(program))
    definition = Definition(tuple, {}, function, target=target, configs="first").inheriting()
    try:
        found = _traced(definition, function, inputs, choice, max_bytes)
    except EmulationError as error:  # It counts in a report even if the caller catches it.
        tell_report("trace", checks=1, failures=[Remark(name_of(function), str(error))])
        raise
    choice.require_met(found.visits)
    origin = found.first_nonfinite
    _tell_report(name_of(function), found.findings, origin)
    if origin and program is None:
        for step in filter(None, (origin.then, origin)):
            if step.program and step.launch is not None and choice.kernel in (None, step.kernel):
                choice.by_launch[step.launch] = step.program
        if set(choice.by_launch.values()) - {_FIRST}:
            del found
            return _traced(definition, function, inputs, choice, max_bytes)
    return found


def _tell_report(name: str, findings: Findings, origin: Origin | None) -> None:
    """An inf or a NaN is only a doubt, since no reference says that it is wrong."""
    doubts = [Remark(name, repr(origin).partition("\n")[0])] if origin else []
    tell_report("trace", checks=1, doubts=doubts)
    for finding in findings:
        finding._tell_report("trace")


@dataclass
class _Choice:
    """Which program of each launch is recorded."""

    kernel: str | None
    program: Program | None
    by_launch: dict[int, Program] = field(default_factory=dict)

    def __call__(self, launch: int, kernel: str, grid: tuple[int, ...]) -> Program | None:
        program = self.program or self.by_launch.get(launch, _FIRST)
        is_inside = all(i < size for i, size in zip(program, grid, strict=True))
        return program if is_inside and self.kernel in (None, kernel) else None

    def require_met(self, visits: Sequence[Visit]) -> None:
        if not visits:
            raise ValueError("function launched no Triton kernel, so there is nothing to trace.")
        if not (own := [x for x in visits if self.kernel in (None, x.kernel)]):
            names = ", ".join(dict.fromkeys(x.kernel for x in visits))
            raise ValueError(f"kernel = {self.kernel!r} was not launched; choose from {names}.")
        if self.program and not any(x.program for x in own):
            grids = ", ".join(dict.fromkeys(f"{x.grid} of {x.kernel}" for x in own))
            raise ValueError(
                f"program = {self.program} is outside the grid; choose one in {grids}."
            )


def _traced(
    definition: Definition,
    function: Callable[..., Any],
    inputs: operands.Arguments,
    choice: _Choice,
    max_bytes: int,
) -> Trace:
    from workbench.emulator.debugging import Recorder, Tracer

    # A second call must draw the same random numbers as the first.
    with suspended(), torch_settings.restored(), torch.random.fork_rng(devices=[]):
        with definition.running():
            copies = emulated.on_the_gpu(operands.private_copy(inputs))
        given, recorder = _tensors(named_inputs(function, copies)), Recorder(choice, max_bytes)
        tracer = Tracer(given, recorder)
        with observe() as observation, definition.running(), tracer.watching():
            output = function(*copies)

        origin = _first_nonfinite(tracer, given, output)
    findings = Findings()
    for finding in observation.findings:
        findings.add(finding)
    return Trace(str(definition.target), recorder, origin, findings, output)


def _first_nonfinite(
    tracer: Tracer, given: Mapping[str, torch.Tensor], output: object
) -> Origin | None:
    parts = dict(operands.leaves(output, "output"))
    returned = _tensors(
        {n: tracer.behind(x) if isinstance(x, float) else x for n, x in parts.items()}
    )
    gradients = _tensors({f"{name}.grad": x.grad for name, x in given.items() if x.is_leaf})
    outputs = {name: (x, None) for name, x in (returned | gradients).items()}
    if origin := tracer.first_nonfinite({**outputs, **tracer.written(given)}):
        return origin
    # NumPy's arrays and Python's lists carry no record, though the tensors behind them may.
    plain = {n: np.array(x) for n, x in parts.items() if isinstance(x, float | list | np.ndarray)}
    floats = {n: x.astype(float) for n, x in plain.items() if x.dtype.kind == "f"}
    stray = tracer.first_nonfinite({n: (torch.from_numpy(x), None) for n, x in floats.items()})
    if returned and not stray:
        return None
    return tracer.first_nonfinite(tracer.survivors()) or stray


def _tensors(named: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}


def _kernel_name(kernel: Any) -> str | None:
    if kernel is None or isinstance(kernel, str):
        return kernel
    if not hasattr(kernel, "arg_names"):
        raise TypeError(f"kernel = {kernel!r} is no Triton kernel; pass one, or its name.")
    while hasattr(kernel, "fn"):  # An autotuner and heuristics wrap it.
        kernel = kernel.fn
    return str(kernel.__name__)


def _program_ids(program: int | Sequence[int] | None) -> Program | None:
    if program is None:
        return None
    given = program if isinstance(program, tuple | list) else [program]
    ids = [as_integer("program", x, "pass its ids, such as 3 or (3, 1)") for x in given]
    if not 1 <= len(ids) <= 3 or min(ids) < 0:
        raise ValueError(f"program = {program!r} is in no grid; pass one to three ids, 0 or more.")
    return (*ids, *_FIRST)[:3]
