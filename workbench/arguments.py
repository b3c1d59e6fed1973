"""Checks of arguments that every part of the workbench makes."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any


class UsageError(Exception):
    """A user's mistake in a command: printed without a traceback, with exit status 2."""


def as_integer(name: str, value: Any, advice: str = "pass an int") -> int:
    """Anything that can index, such as NumPy's integers, but not a bool."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} = {value!r} is not an integer; {advice}.")
    return operator.index(value)


def as_amount(name: str, value: object) -> float:
    """A finite number, 0 or more."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} = {value!r} is not a number; pass one.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} = {value!r} is out of range; pass a finite number, 0 or more.")
    return float(value)


def require_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} = {value!r} is not a bool; pass True or False.")


def require_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} = {value!r} is unknown; use {', '.join(map(str, choices))}.")
