"""Measure one step of a tuning: a few configurations, as the variants of an experiment's case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from workbench.experiment.cases import Case, encode, keys_taken
from workbench.experiment.definition import Variant
from workbench.experiment.measure import Losses, Measurer, OpenCase, Task, Watch
from workbench.experiment.records import Finished
from workbench.experiment.timing.rounds import Race
from workbench.tuning import racing
from workbench.tuning.keywords import keywords_needed

FUNCTION = "function"
"""A tuning's definition has one variant, of this name. Each configuration's is made from it."""


@dataclass(frozen=True)
class Step(Task):
    race_rounds: int | None = None
    """The most rounds of a race, in which clear losers drop out. It is None in a final."""


@dataclass
class StepMeasurer(Measurer):
    """Keeps the latest case open, so that all its steps share the inputs and the reference."""

    autotuned: Any = None
    """If the space is a `triton.autotune` kernel, it is held to each configuration in turn."""
    triton_configs: Mapping[str, Any] = field(default_factory=dict)
    """That kernel's candidates, under their names."""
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

            function = partial(base.function, **keywords_needed(base.function, config))
            function = pinned(function, self.autotuned, self.triton_configs[name])
        prepare = base.prepare and _configured(base.prepare, config)
        return replace(base, function=function, prepare=prepare)


def _configured(function: Callable[..., Any], config: Case) -> Callable[..., Any]:
    return partial(function, **keys_taken(function, config))
