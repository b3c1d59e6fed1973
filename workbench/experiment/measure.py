"""Measure one case of an experiment: check each of its variants, and time those that pass."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch

from workbench.experiment import evidence, torch_settings
from workbench.experiment.cases import Case, encode, for_case
from workbench.experiment.definition import Definition, Options
from workbench.experiment.errors import explain, is_out_of_memory
from workbench.experiment.harness import Candidate, Harness, SetUpError
from workbench.experiment.records import Finished, FlagKind, Row
from workbench.experiment.timing import pools
from workbench.experiment.timing.allocator import keeping_freed_memory
from workbench.machine import Ceilings, Machine, measured_ceilings, this_machine

SET_UP, HARNESS = -1, -2
Watch = Callable[[int], None]
"""Told the phase that begins: a variant's index, SET_UP (inputs and reference) or HARNESS."""
Losses = Mapping[str, tuple[str, str]]
"""The status and message of each variant that must not run again."""


def measure_case(
    definition: Definition,
    case: Case,
    options: Options,
    losses: Losses | None = None,
    watch: Watch = lambda phase: None,
) -> Finished:
    threads = options.threads or torch.get_num_threads()
    phases: dict[str | None, int] = {name: i for i, name in enumerate(definition.variants)}
    candidates = {
        name: Candidate(variant, Row(encode(case), name, "ok"))
        for name, variant in definition.variants.items()
    }

    def heartbeat(name: str | None) -> None:
        watch(phases.get(name, SET_UP))

    for name, candidate in candidates.items():
        if losses and name in losses:
            candidate.drop(*losses[name])
            continue
        heartbeat(name)
        with candidate.guarded():
            if reason := for_case(candidate.variant.skip, case):
                candidate.drop("skipped", reason if isinstance(reason, str) else "")

    def check_and_time(names: list[str]) -> None:
        try:
            harness = Harness(definition, case, options, heartbeat)
        except SetUpError as error:
            for name in names:
                candidates[name].drop("error", str(error))
                candidates[name].ran_out_of_memory = is_out_of_memory(error.__cause__)
            return
        candidates.update({name: harness.check(name, definition.variants[name]) for name in names})
        checked = list(candidates.values())
        _flag_mixed_dtypes(checked)
        evidence.flag_same_code([candidate.row for candidate in checked])
        harness.time(checked, rounds=options.rounds, budget=options.budget)
        if options.recheck:
            harness.recheck(checked)

    with pools.limited(threads), torch_settings.restored(), keeping_freed_memory():
        if wanted := [name for name, candidate in candidates.items() if candidate.is_ok]:
            check_and_time(wanted)
        watch(HARNESS)
        return _finished(list(candidates.values()), options, threads)


def _flag_mixed_dtypes(candidates: Sequence[Candidate]) -> None:
    """The tolerance follows the output's dtype, so a narrower output has an easier gate."""
    right = [candidate for candidate in candidates if candidate.output_dtypes]
    for candidate in right:
        if (dtypes := candidate.output_dtypes) != (first := right[0]).output_dtypes:
            text = f"returns {dtypes}, where {first.row.variant!r} returns {first.output_dtypes}"
            candidate.row.flag(FlagKind.OTHER_DTYPE, text)


def _finished(candidates: Sequence[Candidate], options: Options, threads: int) -> Finished:
    machines: dict[str, Machine] = {}
    usual = next((candidate.device for candidate in candidates if candidate.device), "cpu")
    timed = {candidate.device for candidate in candidates if candidate.is_ok}
    for candidate in candidates:
        if (device := candidate.device or usual) not in machines:
            ceilings = _ceilings(options, device, threads, device in timed)
            machines[device] = dataclasses.replace(this_machine(device, threads), ceilings=ceilings)
        candidate.row.machine = machines[device].id
    rows, short = [each.row for each in candidates], any(x.ran_out_of_memory for x in candidates)
    return Finished(rows, {machine.id: machine for machine in machines.values()}, short)


def _ceilings(options: Options, device: str, threads: int, was_timed: bool) -> Ceilings | None:
    if isinstance(options.ceilings, Ceilings):
        return options.ceilings
    if not (options.ceilings and was_timed):
        return None
    try:
        ceilings = options.busy_ceilings.get(device) or measured_ceilings(device, threads)
    except Exception as error:  # The timings are worth keeping without a roof.
        warnings.warn(f"No ceilings for {device}: {explain(error)}", stacklevel=2)
        return None
    if ceilings.busy:
        options.busy_ceilings[device] = ceilings
    return ceilings
