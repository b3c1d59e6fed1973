"""The table of operations. A builder reads one operation, and returns the function that runs it."""

from collections.abc import Callable
from typing import Any

from workbench.emulator.executor.flow import Function, Step
from workbench.emulator.executor.scheduler import Group
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import DTYPES

Run = Callable[..., Any]
Builder = Callable[..., Run]

_builders: dict[str, tuple[Builder, bool]] = {}


class UnsupportedError(Exception):
    """Raised by a builder. Its text completes "the emulator cannot run"."""


def operation(*names: str, effect: bool = False) -> Callable[[Builder], Builder]:
    """With `effect`, the function gets the running group before its operands."""

    def register(builder: Builder) -> Builder:
        _builders.update(dict.fromkeys(names, (builder, effect)))
        return builder

    return register


def is_known(op: Operation) -> bool:
    return op.name in _builders


def step(op: Operation, *bodies: Function) -> Step:
    """The values that its `bodies` capture come after the operation's own operands."""
    if not is_known(op):
        return refusal(op)
    for kind in (*op.operand_types, *op.result_types):
        if kind.element not in DTYPES:
            return refusal(op, f"{op.name} on the type {kind.element}")
    builder, effect = _builders[op.name]
    try:
        run = builder(op, *bodies)
    except UnsupportedError as what:
        return refusal(op, str(what))
    captured = [value for body in bodies for value in body.captured]
    return Step(run, op.operands + captured, op.results, effect, op)


def refusal(op: Operation, what: str | None = None) -> Step:
    """A step that fails if a program reaches it."""

    def refuse(group: Group) -> None:
        raise group.launch.error(op.place, f"the emulator cannot run {what or op.name}.")

    return Step(refuse, [], op.results, effect=True)
