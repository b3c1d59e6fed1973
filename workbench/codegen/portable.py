"""Run a user's Triton kernels where Triton alone would not: on the CPU, and in another process."""

import functools
import importlib
import io
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import cloudpickle

from workbench.emulator import emulating_cpu_launches


def interpret_cpu_launches(*, waive: str | Iterable[str] = ()) -> AbstractContextManager[object]:
    """Run Triton launches whose tensors are all on the CPU in the emulator, as untimed."""
    return emulating_cpu_launches(waive, poisoning=True)


def pickle_with_kernels(value: object) -> bytes:
    """`cloudpickle.dumps`, extended to Triton kernels. `pickle.loads` reads the result."""
    stream = io.BytesIO()
    _KernelPickler(stream).dump(value)
    return stream.getvalue()


class _KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if type(value).__module__.startswith("triton."):
            from workbench.triton_support.pickling import reduce_kernel

            if (recipe := reduce_kernel(value)) is not NotImplemented:
                return recipe
        if isinstance(value, functools._lru_cache_wrapper) and _is_unimportable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        name = getattr(value, "__name__", "") if isinstance(value, ModuleType) else ""
        if name and type(value) is not ModuleType and sys.modules.get(name) is value:
            return importlib.import_module, (name,)  # Such as torch.backends.
        return super().reducer_override(value)


def _is_unimportable(function: Any) -> bool:
    """A cached function, such as a notebook's kernel factory, is otherwise pickled by its name."""
    home, name = function.__module__, getattr(function, "__qualname__", "")
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return home in by_value or getattr(sys.modules.get(home), name, None) is not function


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
