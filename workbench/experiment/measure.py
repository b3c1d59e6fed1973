"""Measure one case of an experiment: check each of its variants, and time those that pass."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from workbench.experiment import codegen_checks, torch_settings
from workbench.experiment.cases import Case, encode, for_case
from workbench.experiment.definition import Definition, Options, Variant
from workbench.experiment.errors import explain, is_out_of_memory
from workbench.experiment.harness import Candidate, Harness, SetUpError
from workbench.experiment.records import Finished, Row
from workbench.experiment.timing import pools
from workbench.experiment.timing.allocator import keeping_freed_memory
from workbench.experiment.timing.rounds import Race
from workbench.machine import Ceilings, Machine, measured_ceilings, this_machine
from workbench.notebook_host import one_check
from workbench.verdict import Cause, FlagKind, Status, Verdict

SET_UP, HARNESS = -1, -2
Watch = Callable[[int], None]
"""This is told which phase begins: a variant's index, SET_UP or HARNESS."""
Losses = Mapping[str, Verdict]
"""The verdict on each variant that has taken a worker down, and so must not run again."""


@dataclass(frozen=True)
class Task:
    """A task is some variants of one case. It is measured and stored in one piece."""

    case: Case
    variants: Mapping[str, Case]
    """This maps each variant's name to its configuration, which is empty outside a tuning."""
    label: Case = field(default_factory=dict)
    """These extra keys tell apart the tasks of one case."""

    @property
    def key(self) -> str:
        return encode({**self.case, **self.label})


@dataclass
class Measurer:
    """This holds all that a worker needs to measure any task of a run."""

    definition: Definition
    options: Options

    def measure(self, task: Task, losses: Losses, watch: Watch) -> Finished:
        opened = OpenCase(self.definition, task.case, self.options)
        variants = {name: self.definition.variants[name] for name in task.variants}
        return opened.measure(task.key, variants, losses, watch)


@dataclass
class _Phases:
    """The harness holds this and not the open case, since a cycle would keep operands alive."""

    watch: Watch = lambda phase: None
    indices: dict[str | None, int] = field(default_factory=dict)

    def __call__(self, name: str | None) -> None:
        self.watch(self.indices.get(name, SET_UP))


class OpenCase:
    """A case that is being measured. If `reused`, it keeps its inputs and references."""

    def __init__(
        self, definition: Definition, case: Case, options: Options, *, reused: bool = False
    ) -> None:
        self._definition, self._case, self._options = definition, case, options
        self._reused, self._phases = reused, _Phases()
        self._settings = torch_settings.Private()  # What `inputs` sets holds for its case.
        self._harness: Harness | None = None

    def measure(
        self,
        key: str,
        variants: Mapping[str, Variant],
        losses: Losses,
        watch: Watch,
        race: Race | None = None,
    ) -> Finished:
        """Check and time the variants. Their rows are stored under the task's `key`."""
        threads = self._options.threads or torch.get_num_threads()
        self._phases.watch = watch
        self._phases.indices = {name: index for index, name in enumerate(variants)}
        candidates = {name: Candidate(x, Row(key, name)) for name, x in variants.items()}
        for name, candidate in candidates.items():
            if name in losses:
                candidate.record(losses[name])
                continue
            self._phases(name)
            with candidate.guarded():
                if reason := for_case(candidate.variant.skip, self._case):
                    text = reason if isinstance(reason, str) else ""
                    candidate.record(Verdict(Status.SKIPPED, text))

        with one_check(), pools.limited(threads), self._settings.applied(), keeping_freed_memory():
            if any(candidate.is_ok for candidate in candidates.values()):
                self._check_and_time(candidates, race)
            watch(HARNESS)
            for candidate in candidates.values():
                candidate.row.case = key
            return _finished(list(candidates.values()), self._options, threads)

    def _check_and_time(self, candidates: dict[str, Candidate], race: Race | None) -> None:
        wanted, options = {n: x for n, x in candidates.items() if x.is_ok}, self._options
        try:
            harness = self._harness or Harness(self._definition, self._case, options, self._phases)
        except SetUpError as error:
            for candidate in wanted.values():
                candidate.record(Verdict(Status.ERROR, str(error), Cause.SET_UP))
                candidate.ran_out_of_memory = is_out_of_memory(error.__cause__)
            return
        candidates.update({name: harness.check(name, x.variant) for name, x in wanted.items()})
        checked = list(candidates.values())
        _flag_mixed_dtypes(checked)
        codegen_checks.flag_same_code([candidate.row for candidate in checked])
        if not options.timed:
            return
        rounds = race.rounds if race else options.rounds
        harness.time(checked, rounds=rounds, budget=options.budget, race=race)
        if options.recheck:
            harness.recheck(checked)
        self._harness = harness if self._reused else None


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
