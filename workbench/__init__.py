"""Is a kernel right, what did the compiler emit, is it faster, and how far is it from the limit?

Each name is imported on first use, so importing this package is quick and changes nothing.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workbench import lanes, mx
    from workbench.codegen import inspect
    from workbench.codegen.numba_loops.vectorized import vectorized
    from workbench.debugging import trace
    from workbench.emulator import emulate
    from workbench.experiment import (
        Experiment,
        Results,
        Variant,
        assert_matches,
        compare,
        grid,
        load,
    )
    from workbench.fuzzing import fuzz
    from workbench.machine import Ceilings
    from workbench.observation import count
    from workbench.ops.softmax import softmax
    from workbench.profiling import profile
    from workbench.tuning import tune

__all__ = [
    "Ceilings",
    "Experiment",
    "Results",
    "Variant",
    "assert_matches",
    "compare",
    "count",
    "emulate",
    "fuzz",
    "grid",
    "inspect",
    "lanes",
    "load",
    "mx",
    "profile",
    "softmax",
    "trace",
    "tune",
    "vectorized",
]
__version__ = "0.2.0"

_SUBPACKAGES = ("lanes", "mx")
_HOMES = {
    "Ceilings": "machine",
    "Experiment": "experiment",
    "Results": "experiment",
    "Variant": "experiment",
    "assert_matches": "experiment",
    "compare": "experiment",
    "count": "observation",
    "emulate": "emulator",
    "fuzz": "fuzzing",
    "grid": "experiment",
    "inspect": "codegen",
    "load": "experiment",
    "profile": "profiling",
    "softmax": "ops.softmax",
    "trace": "debugging",
    "tune": "tuning",
    "vectorized": "codegen.numba_loops.vectorized",
}


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
