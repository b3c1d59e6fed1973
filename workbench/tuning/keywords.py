"""Find the keys of a configuration that a function never reads.

A launcher that ignores a key runs the same code for each of its values, so all of them pass the
gate although none was tried. The function's bytecode shows this without calling it.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from workbench.experiment.cases import Case, keys_taken, signature_of

_READS_ANY_LOCAL = {"locals", "vars", "eval", "exec", "currentframe", "_getframe"}
_MOST_FORWARDS = 8


def keywords_needed(function: Callable[..., Any], config: Case) -> Case:
    """Return the keys that `function` names or may read.

    A module, a decorator or an `autograd.Function` seems to take any keyword, and then refuses it.
    """
    named = signature.parameters if (signature := signature_of(function)) else {}
    taken = keys_taken(function, config)
    return {key: x for key, x in taken.items() if key in named or _may_read(function, key)}


def unread_keys(functions: Iterable[Callable[..., Any]], keys: Iterable[str]) -> list[str]:
    """Return the keys that certainly have no effect on any of the functions."""
    functions = list(functions)
    return [key for key in keys if not any(_may_read(each, key) for each in functions)]


def _may_read(function: Any, key: str, forwards: int = 0) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(getattr(function, "__self__", None), torch.autograd.function.FunctionMeta):
        return False  # Its `apply` takes no keywords.
    function = function.forward if isinstance(function, torch.nn.Module) else function
    function = getattr(function, "__func__", None) or getattr(function, "py_func", function)
    if not isinstance(function, FunctionType) or forwards > _MOST_FORWARDS:
        return True
    code = function.__code__
    parameters = inspect.getargs(code)
    name = key if key in parameters.args else parameters.varkw
    if name is None:
        return False
    if name in code.co_cellvars or _READS_ANY_LOCAL & set(code.co_names):
        return True
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "LOAD_FAST" in step.opname and name in names:
            following = [each.opname for each in steps[place + 1 : place + 3]]
            if name == key or following != ["DICT_MERGE", "CALL_FUNCTION_EX"]:
                return True
            # All that happens here is `callee(..., **keywords)`, so the callee decides.
            if _may_read(_callee(function, steps[: place + 3]), key, forwards + 1):
                return True
    return False


def _callee(function: FunctionType, steps: list[dis.Instruction]) -> object:
    """Return what the last step calls, if that is a global or closed-over name, or None."""
    *earlier, call = steps
    if call.positions is None or call.positions.col_offset is None:
        return None
    # The expression that gives the callee starts at the same place in the source as the call.
    start = call.positions.lineno, call.positions.col_offset
    parts = [
        step
        for step in earlier
        if step.positions
        and (step.positions.lineno, step.positions.col_offset) == start
        and step.positions != call.positions
        and step.opname != "PUSH_NULL"
    ]
    if len(parts) != 1:
        return None
    if parts[0].opname == "LOAD_GLOBAL":
        return function.__globals__.get(parts[0].argval)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with suppress(KeyError, ValueError):  # It is a local, or its cell is still empty.
        return cells[parts[0].argval].cell_contents
    return None
