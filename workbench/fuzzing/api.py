"""`wb.fuzz`: check the example, search from it, and explain what was found."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from workbench.arguments import as_amount, as_integer, require_choice
from workbench.emulator import Findings, suspended
from workbench.experiment import asserting, torch_settings
from workbench.experiment.definition import Function, Variant
from workbench.experiment.errors import explain
from workbench.experiment.operands import Arguments
from workbench.experiment.seeding import seeded
from workbench.fuzzing.causes import Cause
from workbench.fuzzing.changes import KINDS, describe
from workbench.fuzzing.conditions import Conditions
from workbench.fuzzing.example import Example
from workbench.fuzzing.judging import Judge
from workbench.fuzzing.outcomes import Outcome
from workbench.fuzzing.recipes import Writer
from workbench.fuzzing.reproducer import Reproducer
from workbench.fuzzing.result import Failure, Fuzzing
from workbench.fuzzing.search import Search
from workbench.fuzzing.trials import OutOfBudget, Trial, Trials
from workbench.fuzzing.worker import CrashError, Worker
from workbench.notebook_host import Remark, name_of, one_check, tell_report
from workbench.observation import InterruptedWarning

_OF_THE_GATE = ("configs", "rtol", "atol", "backward")  # A variant holds the other keywords.
_ORDER = ("shape", "values", "dtype", "layout")


def fuzz(
    function: Function | Variant,
    reference: Function | None,
    *inputs: Any,
    target: str | None = None,
    vary: str | Iterable[str] = KINDS,
    where: Callable[..., object] | None = None,
    budget: float = 30,
    trials: int | None = None,
    seed: int = 0,
    allow_weak_gate: bool = False,
    **keywords: Any,
) -> Fuzzing:
    """From one call that passes, look for inputs on which `function` fails.

    reference: says what is right, and which inputs are allowed. With None, only the emulator's
        findings count, and that a view gives what its copy gives.
    vary: which of "shape", "layout", "values" and "dtype" change.
    where: takes the inputs, and returns False to rule them out.
    budget: the seconds for the search, which starts once the example has passed.
    trials: the most inputs to try. With a `seed`, they are the same in every run.

    The other keywords are those of `wb.assert_matches`. The inputs stay as they are.
    """
    kinds = _checked_kinds(vary)
    if budget != math.inf and not as_amount("budget", budget):
        raise ValueError("budget = 0 leaves no time; pass more seconds.")
    if trials is not None and as_integer("trials", trials) < 1:
        raise ValueError(f"trials = {trials} leaves nothing to try; pass 1 or more.")
    if not 0 <= (seed := as_integer("seed", seed)) < 2**32:
        raise ValueError(f"seed = {seed} is out of range; pass 0 to 2**32 - 1.")
    if not (where is None or callable(where)):
        raise TypeError(f"where = {where!r} is no function; pass one that takes the inputs.")
    if reference is None and keywords.get("backward"):
        raise ValueError("backward= takes its gradients from the reference; pass one.")
    named: Any = getattr(function, "function", function) if reference is None else reference
    target = None if target == "cpu" else target
    definition, variant = asserting.defined(function, named, target=target, **keywords)

    name = name_of(variant.function)
    with (
        _counting_a_refusal(name),
        one_check(),
        suspended(),
        torch_settings.restored(),
        seeded(seed),
    ):
        with definition.running():
            example = Example(inputs, variant.function, named)
        if not example.operands:
            raise ValueError("inputs holds no array to vary; pass the tensors as arguments.")
        judge = Judge(example, definition, variant, reference is not None, where, seed)
        started = time.monotonic()
        first = Trial((), example.shapes, _first_call(judge, inputs, allow_weak_gate))
        writer, took = Writer(example), time.monotonic() - started
        with closing(Worker(judge)) as worker:
            tried = Trials(writer, worker, first, took, budget, trials or math.inf)
            search = Search(tried, kinds, seed)
            try:
                with suppress(OutOfBudget):
                    search.run(judge.has_reference, judge.gradient_axes)
            except KeyboardInterrupt:
                warnings.warn("Interrupted; these are the inputs so far.", InterruptedWarning, 2)
        stated = {name: x for name, x in keywords.items() if name in _OF_THE_GATE}
        found = _explained(judge, tried, search, Reproducer(judge, writer, stated))
    found._tell_report()
    return found


class _WrongExampleError(ValueError):
    """The function fails on the very call that the search was to start from."""


@contextmanager
def _counting_a_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except _WrongExampleError as error:
        tell_report("fuzz", checks=1, failures=[Remark(name, str(error))])
        raise


def _checked_kinds(vary: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(vary, Iterable):
        raise TypeError(f"vary = {vary!r} names nothing; pass some of {', '.join(KINDS)}.")
    if not (kinds := (vary,) if isinstance(vary, str) else tuple(vary)):
        raise ValueError(f"vary is empty; pass some of {', '.join(KINDS)}.")
    for kind in kinds:
        require_choice("vary", kind, KINDS)
    return kinds


def _first_call(judge: Judge, inputs: Arguments, allow_weak_gate: bool) -> Outcome:
    """It runs here too, so that each worker inherits what was compiled for it."""
    refusal = "The example does not pass, and wb.fuzz starts from one that does"
    with judge.definition.running():
        if judge.where and not judge.where(*inputs):
            raise ValueError("where rules the example out; pass an example that it takes.")
    try:
        if judge.definition.target is None:  # Unlike an emulated kernel, it can crash.
            worker = Worker(partial(judge.start, inputs, allow_weak_gate))
            with closing(worker), suppress(RuntimeError):  # Below it is raised with its traceback.
                worker.call(math.inf, "__call__")
        outcome = judge.start(inputs, allow_weak_gate)
    except (AssertionError, CrashError) as error:
        raise _WrongExampleError(f"{refusal}: {error}") from error
    except Exception as error:
        raise _WrongExampleError(f"{refusal}: {explain(error)}") from error
    if outcome.status != "ok":
        raise _WrongExampleError(f"{refusal}: {outcome.message}")
    return outcome


def _explained(judge: Judge, tried: Trials, search: Search, reproducer: Reproducer) -> Fuzzing:
    conditions = Conditions(tried.example, tried.rows, search.dimensions)
    failures = []
    for number, cause in enumerate(_merged(search.causes, conditions), 1):
        changes, outcome = cause.smallest.changes, cause.smallest.outcome
        opening = "wrong" if outcome.status == "wrong" else "an error"
        sentence = f"{opening} {conditions.sentence(cause.trials)}"
        recipe = tried.writer.recipe(changes, on_gpu=False if judge.definition.target else None)
        assert recipe
        failures.append(
            Failure(
                status=outcome.status,
                kind=cause.trials[0].changes[-1].kind,
                sentence=sentence,
                change=describe(changes),
                reason=outcome.message,
                count=len(cause.trials),
                inputs=recipe.make(judge.example, judge.seed),
                code=reproducer.test(changes, sentence, number),
            )
        )
    return Fuzzing(
        name_of(judge.variant.function),
        failures,
        _doubts(tried, search) + [f"With the example: {text}" for text in judge.doubts],
        tried.example,
        tried.rows,
        {dimension: conditions.name(dimension) for dimension in search.dimensions},
    )


def _merged(causes: list[Cause], conditions: Conditions) -> list[Cause]:
    """Causes that look alike, and that one condition explains, are one."""

    def place(cause: Cause) -> tuple[bool, bool, int]:
        outcome, kind = cause.smallest.outcome, cause.trials[0].changes[-1].kind
        return outcome.status != "wrong", outcome.symptom == "overflow", _ORDER.index(kind)

    kept: list[Cause] = []
    for cause in sorted(causes, key=place):
        alike = (x for x in kept if x.is_like(cause.smallest))
        if known := next((x for x in alike if conditions.one_for(x.trials + cause.trials)), None):
            known.trials += cause.trials
        else:
            kept.append(cause)
    return kept


def _doubts(tried: Trials, search: Search) -> list[str]:
    doubts = list(search.notes)
    if search.untried is None or search.untried:
        left = "its first changes" if search.untried is None else f"{len(search.untried):,} changes"
        doubts.append(f"The search ended with {left} untried; raise budget= or trials=.")
    if tried.too_slow:
        doubts.append(f"These took too long, and were given up: {'; '.join(tried.too_slow)}.")
    seen = set()
    for trial in (tried.example, *tried.rows):
        for finding in Findings(trial.outcome.findings).warnings:
            if trial.outcome.status == "ok" and finding.identity not in seen:
                seen.add(finding.identity)
                doubts.append(f"With {describe(trial.changes) or 'the example'}: {finding!r}")
    return doubts
