"""The virtual GPU, which takes every launch that the emulator runs."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

from workbench.emulator.checks.configs import launchable
from workbench.emulator.checks.trials import Trials
from workbench.emulator.checks.unwritten import Poisoning
from workbench.emulator.counts.record import Coverage, Record
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.run import run
from workbench.emulator.fake_cuda import (
    FakeCuda,
    admit,
    captures,
    current_capture,
    faking,
    note_query,
)
from workbench.emulator.findings import EmulationError, Finding, Findings
from workbench.emulator.memory import unwritten
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.snapshots import WHOLE_BYTES, Snapshot
from workbench.emulator.memory.state import LaunchState
from workbench.emulator.options import UNTIMED, Options
from workbench.observation import current_observation, mark_untimed
from workbench.tensors import storage_of, tensor_behind, tensors_in
from workbench.triton_support.device import Device, current_device
from workbench.triton_support.launch import Launch, Tuning
from workbench.triton_support.launcher import raise_if_expected
from workbench.triton_support.routing import attached

Runner = Callable[[Launch, Options, Memory, Findings], LaunchState]
launch_runner: ContextVar[Runner] = ContextVar("launch_runner", default=run)
"""It runs the launches that the user asks for. A tracer puts its own here."""


class VirtualGpu(Device):
    """In a `with` block it takes this thread's launches. It keeps a record of each."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.target, is_visible=options.fakes_cuda)
        self.options = options
        self.findings = Findings()
        self.records: list[Record] = []
        self.covers: dict[Hashable, list[Any]] = {}
        """The configurations that were chosen for each specialization of an autotuned kernel."""
        self.on_launch: Callable[[Record], None] | None = None
        """It hears of this GPU's launches, and of those of any GPU that is opened inside it."""
        self._blocks: list[ExitStack] = []

    def __enter__(self) -> Self:
        self.on_launch = self.on_launch or getattr(current_device.get(), "on_launch", None)
        poisoning = Poisoning(
            self.report,
            lambda: current_device.get() is self and not current_capture(),
            bool(self.options.programs),
        )
        with ExitStack() as stack:
            if self.options.fakes_cuda:
                stack.callback(setattr, self, "cuda", self.cuda)
                self.cuda = self.new_cuda(poisoning if self.options.poisons else None)
                stack.enter_context(faking(self.cuda))
            elif self.options.poisons:
                stack.enter_context(poisoning)
            stack.enter_context(attached(self))
            self._blocks.append(stack.pop_all())
        return self

    def __exit__(self, *_error: object) -> None:
        self._blocks.pop().close()

    def new_cuda(self, poisoning: Poisoning | None) -> FakeCuda:
        return FakeCuda(self.target, poisoning)

    def note_query(self) -> None:
        note_query()

    def tune(self, tuning: Tuning) -> Launch:
        """Launch an autotuned kernel. Its other configurations are tried the first time."""
        before_hooks = _before_hooks(tuning)
        found = launchable(tuning, self.options.configs)
        if (launch := next(found, None)) is None:  # The last one's failure is then the launch's.
            self.submit(launch := tuning.prepare(tuning.configs[-1]))
            return launch
        key, others = (launch.kernel, tuning.key), []
        if key not in self.covers:
            self.covers[key] = [launch.config, *(other.config for other in found)]
            others = self.covers[key][1:] if self.options.alternative is None else []
        if len(configs := self.covers[key]) > 1 or before_hooks:  # Only its own hook may have run.
            before_hooks.restore()
            launch = tuning.prepare(configs[(self.options.alternative or 0) % len(configs)])
        self.submit(launch, others, Coverage(key, len(configs), len(tuning.configs)), before_hooks)
        return launch

    def submit(
        self,
        launch: Launch,
        others: Sequence[Any] = (),
        coverage: Coverage | None = None,
        before_hooks: Snapshot | None = None,
    ) -> None:
        """Take a launch as a driver does. It runs now, or when its CUDA graph is replayed."""
        raise_if_expected(launch.kernel)
        if self.cuda:
            admit(self.cuda, launch)
        if not (self.cuda and captures(launch)):
            self.run_checked(launch, others, coverage, before_hooks)

    def run_checked(
        self,
        launch: Launch,
        others: Sequence[Any] = (),
        coverage: Coverage | None = None,
        before_hooks: Snapshot | None = None,
    ) -> None:
        """Take a launch through the checks that run before it, beside it and after it."""
        kernel = prepared(launch.kernel)
        for reason in launch.obstacles():
            message = f"on {self.target.name}, {reason}"
            self.report(
                Finding("cannot_launch", launch.kernel.name, *kernel.location, None, message)
            )

        options, shuffles = self.options, bool(self.options.alternative) and kernel.order_matters
        if shuffles != options.shuffles:
            options = replace(options, shuffles=shuffles)
        trials = Trials(launch, others, before_hooks or Snapshot(), options, _run_apart)
        with launch.announced():
            record = self.execute(launch, trials.memory, options, launch_runner.get())
        record.coverage, record.is_shuffled = coverage, options.shuffles
        self.records.append(record)
        if self.on_launch:
            self.on_launch(record)
        known = {finding.identity for finding in record.findings}
        for finding in trials.findings(compares=record.is_whole):
            if finding.identity not in known:
                known.add(finding.identity)
                self.report(finding)
        _note_writes(trials.memory, record)
        mark_untimed(UNTIMED)
        if observation := current_observation():
            observation.launches.append(record)

    def execute(
        self, launch: Launch, memory: Memory, options: Options | None = None, runner: Runner = run
    ) -> Record:
        """Run a launch's programs once, with the checks that run beside them."""
        found = Findings(on_new=self.findings.on_new)
        try:
            state = runner(launch, options or self.options, memory, found)
        finally:  # The findings may be why it could not go on.
            for finding in found:
                self.report(finding)
        if state.stopped_at and not memory.is_blank:
            warnings.warn(
                f"{state.stopped_at}: in {state.kernel}, programs of the sample wait for ever, "
                "perhaps for those that were left out. What follows is unchecked; leave out "
                "programs= to tell.",
                stacklevel=2,
            )
        return Record.of(launch, state)

    def report(self, finding: Finding) -> None:
        """Keep a finding, and tell the experiment that is judging this call, if there is one."""
        if finding.kind not in self.options.waive:
            self.findings.add(finding)
            if observation := current_observation():
                observation.findings.append(finding)


class Apart(VirtualGpu):
    """A GPU for trials and probes. No experiment hears of what it finds."""

    def report(self, finding: Finding) -> None:
        self.findings.add(finding)


def _before_hooks(tuning: Tuning) -> Snapshot:
    """One configuration's `pre_hook` may clear an output, and must not do so for the others."""
    snapshot = Snapshot()
    if len(tuning.configs) > 1 and any(config.pre_hook for config in tuning.configs):
        for storage in map(storage_of, tensors_in(map(tensor_behind, tuning.arguments))):
            if storage and storage.device.type == "cpu" and storage.nbytes() <= WHOLE_BYTES:
                snapshot.keep(storage, [(0, storage.nbytes())])
    return snapshot


def _run_apart(launch: Launch, options: Options, memory: Memory) -> Findings:
    gpu = Apart(replace(options, prints=False))
    gpu.execute(launch, memory)
    return gpu.findings


class ForCpuTensors(VirtualGpu):
    """Nobody asks this GPU what it has found. So unless an experiment is listening, it raises an
    error after its launch, and makes each other finding a Python warning."""

    _is_launching = False

    def submit(self, launch: Launch, *more: Any, **options: Any) -> None:
        self._is_launching = True
        try:
            super().submit(launch, *more, **options)
        finally:
            self._is_launching = False
        self._tell()

    def report(self, finding: Finding) -> None:
        super().report(finding)
        if not self._is_launching:
            self._tell()

    def _tell(self) -> None:
        found, self.findings, self.records = self.findings, Findings(), []
        if current_observation() is None:
            for finding in found:
                finding._tell_report("emulate")
            for finding in found.warnings:
                warnings.warn(repr(finding), stacklevel=2)
            if found.errors:
                raise EmulationError(repr(found.errors))


def _note_writes(memory: Memory, record: Record) -> None:
    for region in memory.regions:
        storage = region.storage
        if (
            storage is not None
            and storage in memory.written
            and (marks := unwritten.marks_of(storage))
        ):
            marks.writer = record.kernel.name, region.name
            if not record.is_whole:
                unwritten.unpoison(storage)
