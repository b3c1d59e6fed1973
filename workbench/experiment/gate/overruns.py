"""Make a variant's first call with bounds checks in its Numba functions."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from workbench.experiment.definition import Variant


@contextmanager
def bounds_checked(variant: Variant) -> Iterator[list[object]]:
    """Yield a list that gets the functions whose checked copies have run in their place."""
    replaced: list[object] = []
    if "numba" not in sys.modules or "out_of_bounds" in variant.waive:
        yield replaced
        return
    from workbench.codegen.bounds import is_checkable, run_checked
    from workbench.codegen.cpu_code import numba_calls_through

    def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_checkable(function):
            replaced.append(function)
        return run_checked(function, args, kwargs)

    with numba_calls_through(run):
        yield replaced
