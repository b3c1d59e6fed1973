"""NVIDIA's PTX. Each module adds its instructions to the table in `statement.py`."""

from workbench.emulator.assembly.ptx import (  # noqa: F401
    arithmetic,
    comparisons,
    conversions,
    effects,
    integers,
)
from workbench.emulator.assembly.ptx.parser import parse

__all__ = ["parse"]
