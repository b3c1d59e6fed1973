"""An experiment checks and times every variant in every case."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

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
from workbench.experiment.measure import Measurer, Task
from workbench.experiment.records import Row
from workbench.experiment.runners.driver import Logistics, run_tasks, say_why_it_stopped
from workbench.experiment.storage import store as storage
from workbench.machine import Ceilings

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
    rtol, atol: the same, or a dict of them by an output's name or position. By default each
        element has a tolerance of its own, and the output as a whole is tested for bias.
    check: `check(output, *inputs)` replaces the default gate. It asserts, or returns a bool, or
        an object with `.ok` and, if it likes, `.error` and `.message`.
    inspect: record each variant's load width and code hash. Name a GPU target to choose what
        emulated Triton kernels are compiled for.
    target: run the inputs, the reference, the check and the variants as under `wb.emulate`.
        Nothing is then timed.
    backward: a backward pass follows each call, and is judged and timed with it. True is for every
        floating input; or name some of the reference's parameters.
    configs: which of an emulated kernel's autotuned configurations must match the reference:
        "cover", "first" or "all". The default is "cover", or that of an enclosing `wb.emulate`.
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
        configs: str | None = None,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name = {name!r} is not text; give the experiment a name.")
        self.name = name
        self._cases = checked_cases(cases)
        self._definition = Definition(
            *(inputs, checked_variants(variants), reference, check),
            *(flops, bytes, rtol, atol),
            *(inspect, target, checked_backward(backward), configs),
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

        In a notebook, Stop ends the cell instead. It shows them, and names them `stopped_results`.

        store: a folder that gets each case as it finishes. Cases found there are not timed
            again, unless `overwrite` discards them. One is checked again, to notice an edit.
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
        logistics = Logistics(store, isolate, timeout, cluster, overwrite, progress)
        tasks = _Sweep(self.name, self._cases, self._definition.variants, self._after_each_case)
        header, stop = run_tasks(tasks, Measurer(self._definition, options), logistics)
        rows = [row for text in self._cases for row in tasks.rows.get(text, ())]
        results = Results(header, rows, planned=list(self._cases))
        results._tell_report()
        if stop is not None:
            say_why_it_stopped(stop, results, f"{tasks.done} of {tasks.total} cases")
        return results

    def __repr__(self) -> str:
        variants = list(self._definition.variants)
        return f"Experiment({self.name!r}, {len(self._cases):,} cases, variants={variants})"


class _Sweep:
    """The source of an experiment's tasks: one for each case, with all the variants."""

    unit = "case"

    def __init__(
        self, name: str, cases: dict[str, Case], variants: Iterable[str], after: Function | None
    ) -> None:
        self.name, self._cases, self._after_each_case = name, cases, after
        self._variants: dict[str, Case] = {variant: {} for variant in variants}
        self.keys = list(dict.fromkeys(key for case in cases.values() for key in case))
        self.values, self.planned = list(cases.values()), list(cases)
        self.total, self.done, self.failures = len(cases), 0, 0
        self.rows: dict[str, list[Row]] = {}
        self.resumed: list[Task] = []

    def begin(self, stored: Mapping[str, list[Row]]) -> list[Task]:
        self.rows = {text: stored[text] for text in self._cases if text in stored}
        self.done = len(self.rows)
        self.resumed = [Task(self._cases[text], self._variants) for text in self.rows]
        pending = (case for text, case in self._cases.items() if text not in stored)
        return [Task(case, self._variants) for case in pending]

    def take(self, rows: list[Row]) -> list[Task]:
        self.rows[rows[0].case] = rows
        self.done = len(self.rows)
        self.failures += sum(row.status.failed for row in rows)
        if self._after_each_case is not None:
            self._after_each_case()
        return []
