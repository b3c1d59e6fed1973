"""What each operation of TTIR computes. Control flow is the executor's."""

from workbench.emulator.operations import (  # noqa: F401 (each registers its operations)
    accesses,
    arithmetic,
    casts,
    dot,
    libdevice,
    program,
    reductions,
    tiles,
)
from workbench.emulator.operations.accesses import poll
from workbench.emulator.operations.registry import is_known, refusal, step

__all__ = ["is_known", "poll", "refusal", "step"]
