"""Look for wrapped offsets without any values, as on meta tensors."""

from contextlib import suppress

from workbench.emulator.device import Apart
from workbench.emulator.findings import EmulationError, Finding
from workbench.emulator.memory.regions import BlankMemory
from workbench.emulator.options import Options
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch

_PROGRAMS = 4
_MOST_ACCESSES = 20_000


def overflows(launch: Launch) -> list[Finding]:
    """Follow a few programs, the last among them, with every load giving 0."""
    tensors = [tensor_behind(value) for value in launch.variables.values()]
    if all(x is None or x.untyped_storage().nbytes() < 2**31 for x in tensors):
        return []
    gpu = Apart(Options(launch.target, programs=_PROGRAMS, models_adders=False, prints=False))
    for skips_iterations in (False, True):  # Skipping loses what a loop carries, so it is second.
        with suppress(EmulationError):  # What was found up to there stands.
            gpu.execute(launch, BlankMemory(_MOST_ACCESSES, skips_iterations))
            break
    return [finding for finding in gpu.findings if finding.kind == "int32_overflow"]
