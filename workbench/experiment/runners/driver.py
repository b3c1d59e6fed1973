"""Run the tasks of an experiment or a tuning, here or elsewhere, and store each as it ends."""

import dataclasses
import sys
import warnings
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Protocol

from workbench.arguments import as_amount, require_bool
from workbench.emulator.emulation import suspended
from workbench.experiment.cases import Case
from workbench.experiment.errors import DeviceLostError
from workbench.experiment.measure import Measurer, Task, Watch
from workbench.experiment.records import Finished, Header, Row
from workbench.experiment.runners.cluster import ClusterClosedError, ClusterRunner
from workbench.experiment.runners.isolation import IsolatedRunner, pack_job
from workbench.experiment.stopping import Stopped, interrupts_remembered
from workbench.experiment.storage import resuming
from workbench.experiment.storage import store as storage
from workbench.machine import Machine, local_machines
from workbench.notebook_host import in_notebook, keep_in_notebook, progress_bar
from workbench.observation import InterruptedWarning

if TYPE_CHECKING:
    from distributed import Client


class TaskSource(Protocol):
    """A source of tasks. An experiment knows them all at first, and a search makes them up."""

    name: str
    keys: list[str]
    """The names of the keys of its cases."""
    values: list[Case]
    """Every value that its tasks may hold, so that a store can tell when one has changed."""
    planned: list[str]
    """The keys of the tasks that it knows beforehand."""
    resumed: list[Task]
    """The tasks for which `begin` has taken a store's rows."""
    unit: str

    @property
    def total(self) -> int: ...
    @property
    def done(self) -> int: ...
    @property
    def failures(self) -> int: ...

    def begin(self, stored: Mapping[str, list[Row]]) -> list[Task]:
        """Return the first tasks, given the rows of those that a store holds."""

    def take(self, rows: list[Row]) -> list[Task]:
        """Return the tasks that follow from a finished one. They run before all others."""


@dataclasses.dataclass(frozen=True)
class Logistics:
    """These options say where a run happens and is stored. `Experiment.run` explains them."""

    store: storage.Folder | None
    isolate: bool
    timeout: float | None
    cluster: "Client | None"
    overwrite: bool
    progress: bool | None

    def __post_init__(self) -> None:
        if self.timeout is not None and as_amount("timeout", self.timeout) == 0:
            raise ValueError("timeout = 0 leaves no time; pass some seconds, or None.")
        require_bool("isolate", self.isolate)
        require_bool("overwrite", self.overwrite)


def run_tasks(
    tasks: TaskSource, measurer: Measurer, logistics: Logistics
) -> tuple[Header, BaseException | None]:
    """Run every task. Return the rows' header, and the exception that ended the run early."""
    folder = None if logistics.store is None else storage.as_folder("store", logistics.store)
    # Under `wb.emulate`, nothing may be timed either.
    measurer = dataclasses.replace(measurer, definition=measurer.definition.inheriting())

    parts = resuming.parts(measurer.definition, tasks.values, measurer.options, logistics.timeout)
    header = _header(tasks, measurer, resuming.outlines(parts))
    with ExitStack() as stack:
        if folder is not None:
            stack.enter_context(resuming.recorded(parts, header))
        stack.enter_context(suspended())
        raise_if_stopped = stack.enter_context(interrupts_remembered())
        runner = _runner(measurer, logistics, raise_if_stopped)
        writer, old = None, storage.Contents()
        if folder is not None:
            stack.enter_context(storage.locked(folder))
            if not logistics.overwrite:
                old = resuming.continued(folder, header, runner.machines)
        queue = deque(tasks.begin(old.cases))
        if folder is not None:
            check = partial(_check_untimed, measurer, logistics, raise_if_stopped)
            resuming.require_same_outputs(folder, header, old, tasks.resumed, check)
            writer = storage.Writer(folder, header, tasks.planned, old)
            writer.plan(task.key for task in queue)
        finishes = stack.enter_context(closing(runner.run(queue)))
        counts = {"total": tasks.total, "initial": tasks.done, "unit": tasks.unit}
        bar = stack.enter_context(progress_bar(logistics.progress, desc=tasks.name, **counts))
        loaded = len(sys.modules)
        try:
            for finished in finishes:
                raise_if_stopped()
                header.machines.update(finished.machines)
                if writer is not None and loaded != (loaded := len(sys.modules)):
                    header.digests.update(resuming.modules() | header.digests)  # Imported since.
                before = tasks.done
                try:
                    if writer is not None:
                        writer.add(finished.rows)
                finally:  # Ctrl-C during the write must not cost the caller these rows.
                    queue.extendleft(following := tasks.take(finished.rows))
                if writer is not None and following:
                    writer.plan(task.key for task in following)
                if tasks.failures:
                    bar.set_postfix_str(f"{tasks.failures} failed", refresh=False)
                bar.update(tasks.done - before)
        except (KeyboardInterrupt, DeviceLostError, ClusterClosedError) as stop:
            return header, stop
    return header, None


def say_why_it_stopped(stop: BaseException, results: object, finished: str) -> None:
    kept = f"after {finished}, which are kept."
    if not isinstance(stop, KeyboardInterrupt):
        advice = " Restart, and pass isolate=True." * isinstance(stop, DeviceLostError)
        warnings.warn(f"Stopped {kept} {stop}{advice}", stacklevel=3)
    elif in_notebook():
        from IPython.display import display

        name = keep_in_notebook("stopped_results", results)
        display(results)
        raise Stopped(f"Interrupted after {finished}, which are kept in `{name}`.", results)
    else:
        warnings.warn(f"Interrupted {kept}", InterruptedWarning, stacklevel=3)


def _check_untimed(measurer: Measurer, logistics: Logistics, watch: Watch, task: Task) -> Finished:
    options = dataclasses.replace(measurer.options, timed=False, ceilings=False)
    runner = _runner(dataclasses.replace(measurer, options=options), logistics, watch)
    (finished,) = runner.run(deque([task]))
    return finished


def _header(tasks: TaskSource, measurer: Measurer, digests: dict[str, str]) -> Header:
    variants = measurer.definition.variants
    return Header(
        name=tasks.name,
        keys=tasks.keys,
        variants=list(variants),
        margin=float(measurer.options.margin),
        digests=digests,
        versions={name: str(v.version) for name, v in variants.items() if v.version is not None},
    )


def _runner(
    measurer: Measurer, logistics: Logistics, watch: Watch
) -> "_LocalRunner | IsolatedRunner | ClusterRunner":
    timeout = logistics.timeout
    isolate = logistics.isolate or timeout is not None
    if logistics.cluster is not None:
        return ClusterRunner(logistics.cluster, pack_job(measurer), isolate, timeout)
    if isolate:
        return IsolatedRunner(pack_job(measurer, here=True), timeout)
    return _LocalRunner(measurer, watch)


@dataclasses.dataclass
class _LocalRunner:
    measurer: Measurer
    watch: Watch

    def machines(self) -> list[Machine]:
        return local_machines(self.measurer.options.threads)

    def run(self, queue: deque[Task]) -> Generator[Finished, None, None]:
        while queue:
            yield self.measurer.measure(queue.popleft(), {}, self.watch)
