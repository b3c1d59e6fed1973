"""Take one launch through every check: before it, while it runs, and after it."""

import warnings
from collections.abc import Callable

from workbench.emulator.checks import poison
from workbench.emulator.checks.resources import obstacles
from workbench.emulator.checks.tuning import Trials
from workbench.emulator.counts.record import Record
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.run import run
from workbench.emulator.findings import Finding, Findings
from workbench.triton_support.launch import CannotLaunchError, Launch


def submit(
    launch: Launch,
    report: Callable[[Finding], None],
    sample: int | None = None,
    all_configs: bool = False,
) -> Record:
    name = launch.kernel.name
    for reason in obstacles(launch) if launch.kernel.target else ():
        if launch.tuning and launch.tuning.others:
            raise CannotLaunchError
        message = f"on {launch.target.name}, {reason}"
        report(Finding("cannot_launch", name, *prepared(launch.kernel).place, None, message))

    trials = Trials(launch, all_configs, sample)
    found = Findings()
    try:
        state = run(launch, sample, trials.memory, found)
        found += trials.findings()
    finally:  # They may be why it could not go on.
        for finding in found:
            report(finding)
    record = Record(launch, state)
    for region in state.memory.regions:
        if region.storage is not None and region.storage in state.memory.written:
            poison.note_writer(region.storage, name, region.name)
            if record.programs_run < record.programs:
                poison.forgive(region.storage)
    if state.stopped_at:
        warnings.warn(
            f"{state.stopped_at}: in {name}, programs of the sample wait for ever, perhaps for "
            "those that were left out. What follows is unchecked; leave out programs= to tell.",
            stacklevel=2,
        )
    return record
