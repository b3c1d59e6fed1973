"""Run a user's Triton kernels where Triton alone would not: on the CPU, and in another process."""

import io
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import cloudpickle


def interpret_cpu_launches() -> AbstractContextManager[object]:
    """Run Triton launches whose tensors are all on the CPU in the interpreter, as untimed."""
    if sys.modules.get("triton") is None:
        return nullcontext()
    from workbench.kernels.gpu.private_api import interpreting

    return interpreting()


def pickle_with_kernels(value: object) -> bytes:
    """`cloudpickle.dumps`, extended to Triton kernels. `pickle.loads` reads the result."""
    stream = io.BytesIO()
    _KernelPickler(stream).dump(value)
    return stream.getvalue()


class _KernelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if type(value).__module__.startswith("triton."):
            from workbench.kernels.gpu.private_api import reduce_kernel

            if (recipe := reduce_kernel(value)) is not NotImplemented:
                return recipe
        return super().reducer_override(value)
