"""Look for wrapped offsets without any values, as on meta tensors."""

from contextlib import suppress

from workbench.emulator.executor.memory import BlankMemory
from workbench.emulator.executor.run import run
from workbench.emulator.findings import EmulationError, Finding, Findings
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch

_PROGRAMS = 4
_MOST_ACCESSES = 20_000


def overflows(launch: Launch) -> list[Finding]:
    """In a few programs, the last among them, with every load giving 0."""
    tensors = [tensor_behind(value) for value in launch.variables.values()]
    if all(x is None or x.untyped_storage().nbytes() < 2**31 for x in tensors):
        return []
    findings = Findings()
    for skips_turns in (False, True):  # Skipping loses what a loop carries, so it comes second.
        with suppress(EmulationError):  # What was found up to there stands.
            run(launch, _PROGRAMS, BlankMemory(_MOST_ACCESSES, skips_turns), findings)
            break
    return [finding for finding in findings if finding.kind == "int32_overflow"]
