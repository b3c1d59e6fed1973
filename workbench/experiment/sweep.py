"""The experiment itself: run its cases, here or elsewhere, and lose none that has finished."""

import dataclasses
import sys
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from workbench.arguments import as_amount, require_bool
from workbench.emulator.emulation import current_target, suspended
from workbench.experiment.analysis.results import Results
from workbench.experiment.cases import Case
from workbench.experiment.definition import (
    MARGIN,
    Definition,
    Function,
    Options,
    PerCase,
    Tolerance,
    Variant,
    checked_backward,
    checked_cases,
    checked_variants,
)
from workbench.experiment.errors import DeviceLostError
from workbench.experiment.measure import Watch, measure_case
from workbench.experiment.records import FAILURES, Finished, Header, Row
from workbench.experiment.runners.cluster import ClusterClosedError, ClusterRunner
from workbench.experiment.runners.isolation import IsolatedRunner, pack_job
from workbench.experiment.stopping import Stopped, interrupts_remembered
from workbench.experiment.storage import resuming
from workbench.experiment.storage import store as storage
from workbench.machine import Ceilings, Machine, local_machines
from workbench.notebook_host import in_notebook, progress_bar
from workbench.observation import InterruptedWarning

if TYPE_CHECKING:
    from distributed import Client


class Experiment:
    """Variants of one computation, to be checked and timed side by side over some cases.

    cases: a list of dicts, such as `wb.grid` makes.
    inputs: makes a case's arguments, under a fixed seed. Like every function of a case, it is
        passed the keys that it names.
    variants: a function or a `wb.Variant` for each name.
    reference: computes the right result from the inputs, best in float64.
    flops, bytes: a number or a function of the case. Bytes default to inputs plus output.
    rtol, atol: likewise, or a dict of them by an output's name or position. By default each
        element has a tolerance of its own, from how far rounding moves it.
    check: `check(output, *inputs)` replaces the default gate. It asserts, or returns a bool, or
        an object with `.ok` and, if it likes, `.error` and `.message`.
    inspect: record each variant's load width and code hash. Name a GPU target to choose what
        emulated Triton kernels are compiled for.
    target: run the inputs, the reference, the check and the variants as under `wb.emulate`.
        Nothing is then timed.
    backward: a backward pass follows each call, and is judged and timed with it. True is for every
        floating input; or name some of the reference's parameters.
    """

    def __init__(
        self,
        name: str,
        *,
        cases: Iterable[Case],
        inputs: Function,
        variants: Mapping[str, Function | Variant],
        reference: Function | None = None,
        flops: PerCase = None,
        bytes: PerCase = None,
        rtol: Tolerance = None,
        atol: Tolerance = None,
        check: Function | None = None,
        inspect: bool | str = False,
        target: str | None = None,
        backward: bool | Sequence[str] = False,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name = {name!r} is not text; give the experiment a name.")
        self.name = name
        self._cases = checked_cases(cases)
        self._definition = Definition(
            *(inputs, checked_variants(variants), reference, check),
            *(flops, bytes, rtol, atol),
            *(inspect, target, checked_backward(backward)),
        )
        self._definition.require_fit(self._cases.values())
        self._after_each_case: Function | None = None

    def run(
        self,
        *,
        store: storage.Folder | None = None,
        isolate: bool = False,
        timeout: float | None = None,
        cluster: "Client | None" = None,
        overwrite: bool = False,
        rounds: int | None = None,
        budget: float = Options.budget,
        margin: float = MARGIN,
        cache: str | None = None,
        threads: int | None = None,
        seed: int = Options.seed,
        ceilings: Ceilings | bool = True,
        progress: bool | None = None,
        recheck: bool = True,
    ) -> Results:
        """Gate and time every case. After Ctrl-C, warn and return the cases that had finished.

        In a notebook, Stop ends the cell instead, with those cases in the exception's `results`.

        store: a folder that gets each case as it finishes. Cases found there are not run again,
            unless `overwrite` discards them.
        isolate: run in a worker process, where a crash or a hang costs one variant of one case.
        timeout: the seconds that one call may take, compiling included. Implies `isolate`.
        cluster: a `dask.distributed.Client` whose workers run the cases.
        rounds: paired rounds a case. By default they go on until every verdict is settled.
        budget: seconds of timing a case. Slow variants get fewer rounds, but at least three.
        margin: the relative difference that still counts as `same`.
        cache: "warm" (the default on a CPU) or "cold" (on a GPU).
        threads: for torch, BLAS and Numba alike; torch's present count by default.
        ceilings: True measures them once a machine, False goes without, or state a `wb.Ceilings`.
        progress: show a bar; by default in a notebook or a terminal.
        recheck: after the timing, judge each variant again, on new values in the same buffers.
        """
        options = Options(rounds, budget, cache, threads, seed, ceilings, margin, recheck)
        if timeout is not None and as_amount("timeout", timeout) == 0:
            raise ValueError("timeout = 0 leaves no time; pass some seconds, or None.")
        require_bool("isolate", isolate)
        require_bool("overwrite", overwrite)
        folder = None if store is None else storage.as_folder("store", store)
        definition = self._definition
        if definition.target is None:  # Under `wb.emulate`, nothing may be timed either.
            definition = dataclasses.replace(definition, target=current_target())
        header = self._header(definition, options, timeout)
        done: dict[str, list[Row]] = {}

        stop: BaseException | None = None
        with ExitStack() as stack:
            stack.enter_context(suspended())
            raise_if_stopped = stack.enter_context(interrupts_remembered())
            isolate = isolate or timeout is not None
            runner = _runner(definition, options, isolate, timeout, cluster, raise_if_stopped)
            writer = None
            if folder is not None:
                stack.enter_context(storage.locked(folder))
                old = storage.Contents()
                if not overwrite:
                    old = resuming.continued(folder, header, runner.machines)
                writer = storage.Writer(folder, header, self._cases, old)
                done = old.cases

            pending = [case for text, case in self._cases.items() if text not in done]
            finishes = stack.enter_context(closing(runner.run(pending)))
            counts = {"total": len(self._cases), "initial": len(self._cases) - len(pending)}
            bar = stack.enter_context(progress_bar(progress, desc=self.name, unit="case", **counts))
            failures, loaded = 0, len(sys.modules)
            try:
                for finished in finishes:
                    raise_if_stopped()
                    header.machines.update(finished.machines)
                    done[finished.rows[0].case] = finished.rows
                    if loaded != (loaded := len(sys.modules)):  # A variant may import by name.
                        header.digests.update(resuming.modules() | header.digests)
                    if writer is not None:
                        writer.add(finished.rows)
                    if self._after_each_case is not None:
                        self._after_each_case()
                    if failures := failures + sum(row.status in FAILURES for row in finished.rows):
                        bar.set_postfix_str(f"{failures} failed", refresh=False)
                    bar.update()
            except (KeyboardInterrupt, DeviceLostError, ClusterClosedError) as error:
                stop = error
            finally:
                after = resuming.digests(definition, self._cases.values(), options, timeout)
                resuming.note_run(header.digests, after)
        rows = [row for text in self._cases for row in done.get(text, ())]
        results = Results(header, rows, planned=list(self._cases))
        results._tell_report()
        if stop is not None:
            _say_why_it_stopped(
                stop, results, sum(x in done for x in self._cases), len(self._cases)
            )
        return results

    def __repr__(self) -> str:
        variants = list(self._definition.variants)
        return f"Experiment({self.name!r}, {len(self._cases):,} cases, variants={variants})"

    def _header(self, definition: Definition, options: Options, timeout: float | None) -> Header:
        variants = definition.variants
        return Header(
            name=self.name,
            keys=list(dict.fromkeys(key for case in self._cases.values() for key in case)),
            variants=list(variants),
            margin=float(options.margin),
            digests=resuming.digests(definition, self._cases.values(), options, timeout),
            versions={
                name: str(v.version) for name, v in variants.items() if v.version is not None
            },
        )


def _say_why_it_stopped(stop: BaseException, results: Results, done: int, planned: int) -> None:
    kept = f"after {done} of {planned} cases, which are kept."
    if not isinstance(stop, KeyboardInterrupt):
        advice = " Restart, and pass isolate=True." * isinstance(stop, DeviceLostError)
        warnings.warn(f"Stopped {kept} {stop}{advice}", stacklevel=3)
    elif in_notebook():
        raise Stopped(f"Interrupted {kept}", results)
    else:
        warnings.warn(f"Interrupted {kept}", InterruptedWarning, stacklevel=3)


def _runner(
    definition: Definition,
    options: Options,
    isolate: bool,
    timeout: float | None,
    cluster: "Client | None",
    watch: Watch,
) -> "_LocalRunner | IsolatedRunner | ClusterRunner":
    if cluster is not None:
        return ClusterRunner(cluster, pack_job(definition, options), isolate, timeout)
    if isolate:
        return IsolatedRunner(pack_job(definition, options, here=True), timeout)
    return _LocalRunner(definition, options, watch)


@dataclasses.dataclass
class _LocalRunner:
    definition: Definition
    options: Options
    watch: Watch

    def machines(self) -> list[Machine]:
        return local_machines(self.options.threads)

    def run(self, cases: Iterable[Case]) -> Generator[Finished, None, None]:
        return (
            measure_case(self.definition, case, self.options, None, self.watch) for case in cases
        )
