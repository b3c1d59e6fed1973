"""A case is a dict that an experiment sweeps over. In a store, JSON text stands for it."""

import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

Case = Mapping[str, Any]
MAX_CASES = 1_000_000
_DEEPEST = 32


def grid(**axes: Iterable[Any]) -> list[dict[str, Any]]:
    """Every combination of the values, as a list of dicts. The last key varies fastest."""
    lists, room = {}, MAX_CASES
    for key, values in axes.items():
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"{key} = {values!r} is not a list of values; pass [{values!r}].")
        lists[key] = list(itertools.islice(values, room + 1))
        if not lists[key]:
            raise ValueError(f"{key} = {values!r} leaves the grid empty; give it a value.")
        if not (room := room // len(lists[key])):
            raise ValueError(f"The grid has over {MAX_CASES:,} cases; give {key} fewer values.")
    if not lists:
        raise ValueError("The grid is empty; give it a key, as in grid(rows=[256, 4096]).")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def encode(case: Case) -> str:
    """Return the text that identifies a case, whatever the order of its keys."""
    return json.dumps({key: _plain(value) for key, value in case.items()}, sort_keys=True)


def decode(text: str) -> dict[str, Any]:
    """Return a case as frames show it, with only numbers, text, None and tuples of them."""
    return {key: _plain(value) for key, value in json.loads(text).items()}


def describe(case: Case) -> str:
    return ", ".join(f"{key}={_plain(value)}" for key, value in case.items()) or "the one case"


def stable_text(value: object) -> str:
    """Return `str(value)` without the addresses that change from one process to the next."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def is_plain(value: object) -> bool:
    """Return True if a case's value can be told from every other by its text alone."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str | np.generic | torch.dtype)


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"A case's value is nested over {_DEEPEST} deep; pass a name for it.")
    if isinstance(value, np.ndarray | np.generic | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return tuple(_plain(item, depth + 1) for item in value)
    for item in value.values() if isinstance(value, Mapping) else ():
        _plain(item, depth + 1)
    return getattr(value, "__name__", None) or stable_text(value)


def for_case(setting: Any, case: Case) -> Any:
    """Return a setting's value in one case. A setting that is a function is called."""
    return setting(**keys_taken(setting, case)) if callable(setting) else setting


def require_keys(
    argument: str, function: Callable[..., Any], case: Case, whose: str = "the case's"
) -> None:
    """Refuse a function that cannot be called with the keys of `case`."""
    if (signature := signature_of(function)) is None:
        return
    try:
        signature.bind(**keys_taken(function, case))
    except TypeError as error:
        raise TypeError(
            f"{argument} cannot be called with {whose} keys {list(case)} ({error}); "
            "name its parameters after them."
        ) from None


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def parameter_names(function: Callable[..., Any] | None, count: int) -> list[str]:
    """Name the first `count` arguments of `function`. One without a name is `inputs[2]`."""
    signature = signature_of(function) if function else None
    parameters = signature.parameters.values() if signature else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"inputs[{place}]" for place in range(len(names), count)]


def keys_taken(function: Callable[..., Any], case: Case) -> Case:
    """Return the case's keys that `function` names, or all of them if it takes `**keywords`."""
    signature = signature_of(function)
    if signature is None or any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        return case
    return {key: value for key, value in case.items() if key in signature.parameters}
