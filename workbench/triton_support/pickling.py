"""Send a `@triton.jit` function to another process."""

import hashlib
import inspect
import linecache
import sys
from types import FunctionType
from typing import Any

from triton.runtime.jit import JITCallable


def reduce_kernel(value: object) -> Any:
    """A pickle recipe for a `@triton.jit` function, or NotImplemented for anything else.

    Such a function holds a lock and needs its source, which a notebook cell leaves in no file.
    """
    kernel: Any = value
    if not isinstance(value, JITCallable) or not hasattr(kernel, "fn"):
        return NotImplemented
    home, name = kernel.__module__, kernel.__qualname__
    if home != "__main__" and getattr(sys.modules.get(home), name, None) is kernel:
        return name
    keys = inspect.signature(type(kernel)).parameters.keys() - {"fn"}
    options = {key: getattr(kernel, "_repr" if key == "repr" else key) for key in keys}
    lines = ["\n"] * (kernel.starting_line_number - 1) + kernel.raw_src
    return _rebuild_kernel, (type(kernel), kernel.fn, lines, options)


def _rebuild_kernel(kind: Any, function: FunctionType, lines: list[str], options: Any) -> Any:
    source = "".join(lines)
    filename = f"<kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, lines, filename)
    function.__code__ = function.__code__.replace(co_filename=filename)
    return kind(function, **options)
