"""Send a `@triton.jit` function to another process."""

import hashlib
import inspect
import linecache
import sys
from types import FunctionType
from typing import Any

import cloudpickle
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITCallable


def reduce_kernel(value: object) -> Any:
    """A pickle recipe for a `@triton.jit` function, or NotImplemented for anything else.

    Such a function holds a lock and needs its source, which a notebook cell leaves in no file.
    """
    kernel: Any = value
    if isinstance(value, Autotuner | Heuristics):
        return _by_reference(kernel)
    if not isinstance(value, JITCallable) or not hasattr(kernel, "fn"):
        return NotImplemented
    home, name = kernel.__module__, kernel.__qualname__
    if home != "__main__" and getattr(sys.modules.get(home), name, None) is kernel:
        return name
    keys = inspect.signature(type(kernel)).parameters.keys() - {"fn"}
    options = {key: getattr(kernel, "_repr" if key == "repr" else key) for key in keys}
    lines = ["\n"] * (kernel.starting_line_number - 1) + kernel.raw_src
    return _rebuild_kernel, (type(kernel), kernel.fn, lines, options)


def _by_reference(wrapper: Any) -> Any:
    """A launcher that a worker imports uses its module's own tuner, and not a copy."""
    function = wrapper
    while hasattr(function, "fn"):
        function = function.fn
    home = function.__module__
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    if home in sys.modules and not {home, home.partition(".")[0]} & by_value:
        for name, member in vars(sys.modules[home]).items():
            if member is wrapper:
                return getattr, (sys.modules[home], name)
    return NotImplemented


def _rebuild_kernel(kind: Any, function: FunctionType, lines: list[str], options: Any) -> Any:
    source = "".join(lines)
    filename = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, lines, filename)
    function.__code__ = function.__code__.replace(co_filename=filename)
    return kind(function, **options)
