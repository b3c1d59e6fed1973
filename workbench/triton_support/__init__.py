"""Every use of Triton's private API. This module and `targets` import no Triton."""

import importlib
from types import ModuleType


def require_triton() -> ModuleType:
    try:
        return importlib.import_module("triton")
    except ImportError as error:
        raise ImportError(
            "This needs Triton, which is not installed; on Linux, run `pip install triton`."
        ) from error
