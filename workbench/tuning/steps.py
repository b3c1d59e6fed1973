"""Measure one step of a tuning: a few configurations, as the variants of an experiment's case."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from workbench.experiment.cases import Case, encode, keys_taken, signature_of
from workbench.experiment.definition import Variant
from workbench.experiment.measure import Losses, Measurer, OpenCase, Task, Watch
from workbench.experiment.records import Finished
from workbench.experiment.timing.rounds import Race
from workbench.tuning import racing

FUNCTION = "function"
"""The one variant of a tuning's definition, from which each configuration's is made."""
_REFUSAL = re.compile("(unexpected|takes no) keyword argument")


@dataclass(frozen=True)
class Step(Task):
    race_rounds: int | None = None
    """Clear losers drop out on the way. None is for a final, in which all stay."""


@dataclass
class StepMeasurer(Measurer):
    """Keeps the latest case open, so that all its steps share the inputs and the reference."""

    autotuned: Any = None
    """A `triton.autotune` kernel, to be held to each configuration in turn."""
    triton_configs: Mapping[str, Any] = field(default_factory=dict)
    """Its candidates, by name."""
    _open: dict[str, OpenCase] = field(default_factory=dict, init=False)

    def measure(self, task: Task, losses: Losses, watch: Watch) -> Finished:
        assert isinstance(task, Step)
        if (text := encode(task.case)) not in self._open:
            self._open = {text: OpenCase(self.definition, task.case, self.options, reused=True)}
        variants = {name: self._variant(name, config) for name, config in task.variants.items()}
        survivors = partial(racing.survivors, margin=self.options.margin)
        race = Race(task.race_rounds, survivors) if task.race_rounds else None
        return self._open[text].measure(task.key, variants, losses, watch, race)

    def _variant(self, name: str, config: Case) -> Variant:
        base = self.definition.variants[FUNCTION]
        function = _configured(base.function, config)
        if self.autotuned is not None:
            from workbench.triton_support.autotune import pinned

            function = _where_taken(base.function, config)
            function = pinned(function, self.autotuned, self.triton_configs[name])
        prepare = base.prepare and _configured(base.prepare, config)
        return replace(base, function=function, prepare=prepare)


def _configured(function: Callable[..., Any], config: Case) -> Callable[..., Any]:
    return partial(function, **keys_taken(function, config))


def _where_taken(function: Callable[..., Any], config: Case) -> Callable[..., Any]:
    """A module or an `autograd.Function` seems to take any keyword, and then refuses them.

    Its autotuned kernel needs none.
    """
    keywords, signature = keys_taken(function, config), signature_of(function)
    named = {key: x for key, x in config.items() if signature and key in signature.parameters}

    def call(*inputs: Any) -> Any:
        nonlocal keywords
        try:
            return function(*inputs, **keywords)
        except TypeError as error:
            if len(keywords) == len(named) or not _REFUSAL.search(str(error)):
                raise
        keywords = named
        return function(*inputs, **named)

    return call
