"""`wb.tune`: check the arguments, run the searches, and hand back what they found."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.arguments import as_integer
from workbench.experiment.cases import Case, keys_taken, signature_of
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
)
from workbench.experiment.records import RESERVED
from workbench.experiment.runners.driver import Logistics, run_tasks, say_why_it_stopped
from workbench.experiment.storage.store import Folder
from workbench.machine import Ceilings
from workbench.tuning import summary
from workbench.tuning.keywords import unread_keys
from workbench.tuning.result import Tuning
from workbench.tuning.space import MOST_VALUES, Space, name_of, regions
from workbench.tuning.stages import STEP_KEY, CaseSearch, TuningTasks
from workbench.tuning.steps import FUNCTION, StepMeasurer

if TYPE_CHECKING:
    from distributed import Client

_MOST_TRIALS = 100_000


class NothingRightError(ValueError):
    """No configuration passed the gate in any case. `tuning` holds the rows."""

    tuning: Tuning


def tune(
    function: Function | Variant,
    space: Mapping[str, Iterable[Any]] | Iterable[Any] | Any,
    *,
    where: Callable[..., object] | None = None,
    cases: Iterable[Case] = ({},),
    inputs: Function,
    reference: Function | None = None,
    trials: int = 200,
    target: str | None = None,
    store: Folder | None = None,
    name: str | None = None,
    flops: PerCase = None,
    bytes: PerCase = None,
    rtol: Tolerance = None,
    atol: Tolerance = None,
    check: Function | None = None,
    inspect: bool | str = False,
    backward: bool | Sequence[str] = False,
    isolate: bool = False,
    timeout: float | None = None,
    cluster: "Client | None" = None,
    overwrite: bool = False,
    rounds: int | None = 30,
    budget: float = Options.budget,
    margin: float = MARGIN,
    cache: str | None = None,
    threads: int | None = None,
    seed: int = Options.seed,
    ceilings: Ceilings | bool = True,
    progress: bool | None = None,
) -> Tuning:
    """Find the fastest configuration that is right, in each case.

    function: is called as `function(*inputs, **config)`. A `wb.Variant` may wrap it, whose
        `prepare` then gets the keys that it names too.
    space: a list of values for each key; or a list of dicts or of `triton.Config`; or a
        `triton.autotune` kernel, which is held to each of its candidates while `function` runs.
    where: says whether a configuration is allowed. It gets the keys that it names, a case's too.
    trials: the most configurations to try in a case. A larger space is searched.
    target: check each configuration on this emulated GPU. Nothing is then timed, and those that
        are right are put in the order of the least time that the GPU's datasheet allows.
    rounds: paired rounds of the final. None goes on until every verdict is settled.
    budget: the most seconds of timing for one step: a batch of the search, or the final.
    seed: of the inputs and of the search.

    The others are as in `wb.Experiment` and its `run`.
    """
    variant = _checked_function(function)
    if not isinstance(name, str | None):
        raise TypeError(f"name = {name!r} is not text; pass some, or leave it out.")
    if not 1 <= (trials := as_integer("trials", trials)) <= _MOST_TRIALS:
        raise ValueError(f"trials = {trials} is out of range; pass 1 to {_MOST_TRIALS:,}.")
    all_cases = list(checked_cases(cases).values())
    definition = Definition(
        *(inputs, {FUNCTION: variant}, reference, check),
        *(flops, bytes, rtol, atol),
        *(inspect, target, checked_backward(backward)),
    )
    definition.require_fit(all_cases)
    options = Options(rounds, budget, cache, threads, seed, ceilings, margin)
    logistics = Logistics(store, isolate, timeout, cluster, overwrite, progress)

    configs, autotuned, kernel_name, triton_configs = _read_triton(space, variant)
    whole = Space.of(configs)
    _require_free_keys(whole, all_cases)
    if autotuned is None:
        _require_taken(whole, variant)
    allowed = regions(whole, where, all_cases, trials, int(seed))
    # An autotuned kernel gets its keys whether or not the function reads them.
    unread = unread_keys(_takers(variant), whole.axes) if autotuned is None else []
    pairs = zip(all_cases, allowed, strict=True)
    searches = [CaseSearch(*pair, trials, options, kernel_name, unread) for pair in pairs]

    tasks = TuningTasks(name or _name_of(variant.function), searches)
    measurer = StepMeasurer(definition, options, autotuned, triton_configs)
    header, stop = run_tasks(tasks, measurer, logistics)
    tuning = Tuning(header, searches, triton_configs)
    summary.tell_the_report(tasks.name, searches)
    if stop is not None:
        say_why_it_stopped(stop, tuning, f"{tasks.done} of {tasks.total} configurations")
    elif not any(map(summary.has_a_right_one, searches)):
        error = NothingRightError(
            f"{summary.why_no_winner(searches[0])}\nThis error's .tuning has every row."
        )
        error.tuning = tuning
        raise error
    elif lost := [search for search in searches if summary.has_failed(search)]:
        more = f"\nThe same holds in {len(lost) - 1:,} more cases." * (len(lost) > 1)
        warnings.warn(summary.why_no_winner(lost[0]) + more, stacklevel=2)
    return tuning


def _checked_function(function: Function | Variant) -> Variant:
    inner = function.function if isinstance(function, Variant) else function
    if type(inner).__module__.startswith("triton."):
        raise TypeError(
            "function is a Triton kernel, which needs a grid; pass the function that launches it. "
            "An autotuned kernel can be the space=."
        )
    return function if isinstance(function, Variant) else Variant(function)


def _takers(variant: Variant) -> list[Function]:
    """Return the functions that are given a configuration's keys."""
    return [taker for taker in (variant.function, variant.prepare) if taker]


def _name_of(function: Function) -> str:
    name = str(getattr(getattr(function, "func", function), "__name__", ""))
    return name if name.isidentifier() else "tuning"


class _ReadSpace(NamedTuple):
    plain: Any
    autotuned: Any = None
    kernel_name: str = ""
    triton_configs: Mapping[str, Any] = {}


def _read_triton(space: Any, variant: Variant) -> _ReadSpace:
    if sys.modules.get("triton") is None:
        return _ReadSpace(space)
    from workbench.triton_support import autotune

    if isinstance(space, Iterator):
        space = list(islice(space, MOST_VALUES + 1))
    kernel, kernel_name, configs = None, "", space
    if autotune.is_kernel(space):
        if (tuner := autotune.autotuner_in(space)) is None:
            raise TypeError(
                "space is a Triton kernel without triton.autotune, so it has no candidates; pass "
                "a dict like {'BLOCK': [64, 128]}."
            )
        kernel, kernel_name, configs = space, autotune.name_of_kernel(space), tuner.configs
    if not (isinstance(configs, list | tuple) and any(map(autotune.is_config, configs))):
        return _ReadSpace(space)
    if not all(map(autotune.is_config, configs)):
        raise TypeError("space mixes triton.Config with other values; pass one kind.")
    if kernel is None and any(config.pre_hook for config in configs):
        warnings.warn(
            "The pre_hook of a triton.Config in a list is not run, so it is not checked either; "
            "pass a kernel that is autotuned over the list as the space=.",
            stacklevel=3,
        )
    takers = _takers(variant)
    wanted = {key for taker in takers if (x := signature_of(taker)) for key in x.parameters}
    if kernel is not None or any(keys_taken(taker, {"": None}) for taker in takers):
        wanted |= {"num_warps", "num_stages"}
    plain = autotune.as_keywords(configs, wanted)
    keys = dict.fromkeys(key for config in plain for key in config)
    names = [name_of({key: config[key] for key in keys if key in config}) for config in plain]
    by_name = dict(zip(names, configs, strict=True))
    for name, config in zip(names, configs, strict=True):
        if kernel is not None and by_name[name].pre_hook is not config.pre_hook:
            raise ValueError(
                f"Two of the kernel's candidates, {name}, differ only in their pre_hook; drop one."
            )
    return _ReadSpace(plain, kernel, kernel_name, by_name)


def _require_free_keys(space: Space, cases: list[Case]) -> None:
    in_cases = {key for case in cases for key in case}
    for key in (*space.axes, *in_cases):
        if key in RESERVED or key in (STEP_KEY, "slowdown"):
            raise ValueError(f"The key {key!r} is a column of the results; rename it.")
    if shared := [key for key in space.axes if key in in_cases]:
        raise ValueError(f"{shared[0]!r} is a key of both space and cases; rename one.")


def _require_taken(space: Space, variant: Variant) -> None:
    taken = {key for taker in _takers(variant) for key in keys_taken(taker, space.axes)}
    if unused := [key for key in space.axes if key not in taken]:
        raise TypeError(
            f"space has the key {unused[0]!r}, which function does not take; add a parameter of "
            "that name, or **config."
        )
