"""AMD's assembly for CDNA. Each module adds its instructions to the table in `statement.py`."""

from workbench.emulator.assembly.amdgcn import arithmetic, conversions, effects  # noqa: F401
from workbench.emulator.assembly.amdgcn.statement import parse

__all__ = ["parse"]
