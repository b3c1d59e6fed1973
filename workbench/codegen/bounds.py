"""Find an overrun in a user's Numba function before it can spoil memory.

Numba checks no index unless it is told to, and an exception cannot leave a `prange`. So a call
goes to a copy of the function that is compiled for one thread, with bounds checks, as are the
functions that it calls. Numba's error names no line. Running the plain Python finds that.
"""

import itertools
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher

from workbench.emulator.findings import Finding, OverrunError

_run = CPUDispatcher.__call__
_NOT_THE_USERS = ("numba.", "workbench.")
_NUMBAS_MESSAGE = "index is out of bounds"
_MOST_PYTHON_LINES = 1_000_000  # About a second.
_checked: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _TooLongError(Exception):
    pass


def is_checkable(function: object) -> bool:
    return (
        isinstance(function, CPUDispatcher)
        and not str(function.py_func.__module__).startswith(_NOT_THE_USERS)
        and not function.targetoptions.get("forceobj")
    )


def run_checked(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a Numba function, and raise an `OverrunError` in place of an access out of bounds."""
    if not is_checkable(function):
        return _run(function, *args, **kwargs)
    try:
        return _run(_copy(function, _with_checks, _checked), *args, **kwargs)
    except NumbaError:  # It did not compile, so nothing has run.
        pass
    except IndexError as error:
        if str(error) != _NUMBAS_MESSAGE:
            raise
        raise OverrunError(_located(function, args, kwargs)) from None
    return _run(function, *args, **kwargs)


def _with_checks(original: Any, python: FunctionType) -> Any:
    options = original.targetoptions | {"boundscheck": True, "parallel": False}
    if original.targetoptions.get("parallel"):  # There, a division by zero does not raise.
        options.setdefault("error_model", "numpy")
    return numba.jit(locals=original.locals, **options)(python)


def _copy(function: Any, make: Callable[[Any, FunctionType], Any], known: Any) -> Any:
    """Return `make` of a function, in which each Numba function that it names is such a copy."""
    if function in known:
        return known[function]
    old = function.py_func
    # Only what it uses, or the copy would keep a notebook's tensors alive, and its own original.
    used = {"__name__", "__builtins__", *_names_in(old.__code__)}
    names = {name: value for name, value in old.__globals__.items() if name in used}
    cells = tuple(CellType() for _ in old.__closure__ or ())
    python = FunctionType(old.__code__, names, old.__name__, old.__defaults__, cells)
    known[function] = made = make(function, python)  # First, since it may call itself.

    def swapped(value: object) -> object:
        return _copy(value, make, known) if is_checkable(value) else value

    names.update({name: swapped(value) for name, value in names.items()})
    for cell, given in zip(cells, old.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            cell.cell_contents = swapped(given.cell_contents)
    return made


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *itertools.chain(*inner)]


def _located(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finding:
    code, lines, tracer = function.py_func.__code__, itertools.count(), sys.gettrace()
    place = code.co_name, code.co_filename, code.co_firstlineno
    message = "an index is out of bounds; with smaller inputs, its line is found too"

    def count_lines(_frame: FrameType, _event: str, _argument: object) -> Any:
        if next(lines) > _MOST_PYTHON_LINES:
            raise _TooLongError
        return count_lines

    python = _copy(function, lambda _, plain: plain, {})
    try:
        with np.errstate(all="ignore"):
            sys.settrace(count_lines)
            python(*args, **kwargs)
    except IndexError as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place, message = (frame.name, frame.filename, frame.lineno or 0), str(error)
    except Exception:  # It is too long, or it uses what only Numba can run.
        pass
    finally:
        sys.settrace(tracer)
    return Finding("out_of_bounds", *place, None, message)
