"""How often the gate and the timing give a wrong verdict, on this machine."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch

from workbench.experiment import Experiment, Results, Variant, compare, grid
from workbench.studies import gate_calibration

MOST_FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Rate:
    """How often something happened, and the share of the trials that it must stay within."""

    event: str
    count: int
    trials: int
    at_least: float = 0.0
    at_most: float = 1.0

    @property
    def ok(self) -> bool:
        return self.at_least <= self.count / self.trials <= self.at_most

    def __str__(self) -> str:
        target = f"at least {self.at_least:.0%}" if self.at_least else f"at most {self.at_most:.0%}"
        share = f"{self.count} of {self.trials} ({self.count / self.trials:.1%})"
        return f"{self.event}: {share}; target {target}: {'met' if self.ok else 'MISSED'}"


def gate_rates(names: Iterable[str]) -> list[Rate]:
    """Of those operators in three dtypes, forward and backward."""
    frame = gate_calibration.judged(names)
    right = frame.variant == gate_calibration.RIGHT
    passed, caught = frame.status[right] == "ok", frame.status[~right] == "wrong"
    operators = f"{frame.operator.nunique()} operators"
    return [
        Rate(f"torch's own result passes, on {operators}", passed.sum(), len(passed), 0.99),
        Rate("a planted bug fails", caught.sum(), len(caught), at_least=0.99),
    ]


def paired_rates(trials: int) -> list[Rate]:
    """Each trial times 100 softmaxes against 100, against 105 and against 103, by the defaults."""
    same, five, three = (_verdicts(trials, times) for times in (100, 105, 103))
    false = same.count("faster") + same.count("slower")
    false += sum(each.count("faster") + each.count("same") for each in (five, three))
    return [
        Rate("false verdicts", false, 3 * trials, at_most=0.01),
        Rate("identical variants called the same", same.count("same"), trials, at_least=0.8),
        Rate("a 5% difference found", five.count("slower"), trials, at_least=0.95),
        Rate("a 3% difference found", three.count("slower"), trials, at_least=0.7),
    ]


def _verdicts(trials: int, times: int) -> list[str]:
    results = Experiment(
        "calibration",
        cases=grid(trial=range(trials)),
        inputs=lambda trial: (torch.randn(16 << trial % 2, 1024),),
        variants={"old": _repeated(100), "new": _repeated(times)},
        reference=_reference,
    ).run(ceilings=False)
    return list(_require_whole(results).speedup("old")["verdict"])


def rerun_rates(reruns: int) -> list[Rate]:
    """Run one experiment in fresh processes, and compare every run with every other."""
    sizes = [4, 16, 64, 256, 1024, 4096]
    experiment = Experiment(
        "reruns",
        cases=grid(rows=sizes),
        inputs=lambda rows: (torch.randn(rows, 512),),
        variants={
            "torch": lambda x: x.softmax(-1),
            "numpy": Variant(_numpy_softmax, prepare=lambda x: (x.numpy(),)),
        },
        reference=_reference,
    )
    runs = [_require_whole(experiment.run(isolate=True, ceilings=False)) for _ in range(reruns)]
    pairs = list(itertools.permutations(runs, 2))
    parts = [(a.where(rows=rows), b.where(rows=rows)) for a, b in pairs for rows in sizes]
    return [
        Rate(
            f"false alarms between reruns, {rows} rows a comparison",
            sum(not compare(old, new).ok for old, new in comparisons),
            len(comparisons),
            at_most=MOST_FALSE_ALARMS,
        )
        for rows, comparisons in ((2, parts), (2 * len(sizes), pairs))
    ]


def _repeated(times: int) -> Callable[[torch.Tensor], torch.Tensor]:
    def softmaxes(x: torch.Tensor) -> torch.Tensor:
        for _ in range(times - 1):
            x.softmax(-1)
        return x.softmax(-1)

    return softmaxes


def _numpy_softmax(x: np.ndarray) -> np.ndarray:
    weights: np.ndarray = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _reference(x: torch.Tensor) -> torch.Tensor:
    return x.double().softmax(-1)


def _require_whole(results: Results) -> Results:
    if not results.ok:
        raise RuntimeError(f"The calibration did not finish:\n{results}")
    return results
