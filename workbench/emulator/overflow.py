"""Look for wrapped offsets without any values, as on meta tensors."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import torch

from workbench.emulator.device import Apart
from workbench.emulator.executor.run import written_arguments
from workbench.emulator.findings import EmulationError, Finding
from workbench.emulator.memory.regions import BlankMemory
from workbench.emulator.options import Options
from workbench.tensors import storage_of, tensor_behind, tensors_in
from workbench.triton_support.launch import Launch

_PROGRAMS = 4
_MOST_ACCESSES = 20_000
_INDICES = (torch.int32, torch.int64)


Storages = Collection[torch.UntypedStorage | None]


def known_integers(launches: Sequence[Launch], given: Iterable[object]) -> Storages:
    """Return the caller's integer tensors that hold values, and that no launch may change."""
    integers = [x for x in tensors_in(given) if x.is_cpu and x.dtype in _INDICES]
    outputs = (
        tensor_behind(launch.variables.get(name))
        for launch in (launches if integers else ())
        for name in written_arguments(launch)
    )
    return set(map(storage_of, integers)) - set(map(storage_of, tensors_in(outputs)))


def overflows(launch: Launch, known: Storages = ()) -> list[Finding]:
    """Follow a few programs, the last among them. A load gives 0, unless its tensor is `known`."""
    tensors = [tensor_behind(value) for value in launch.variables.values()]
    if all(x is None or x.untyped_storage().nbytes() < 2**31 for x in tensors):
        return []
    gpu = Apart(Options(launch.target, programs=_PROGRAMS, models_adders=False, prints=False))
    for skips_iterations in (False, True):  # Skipping loses what a loop carries, so it is second.
        with suppress(EmulationError):  # What was found up to there stands.
            gpu.execute(launch, BlankMemory(_MOST_ACCESSES, skips_iterations, known))
            break
    return [finding for finding in gpu.findings if finding.kind == "int32_overflow"]
