"""How often the timing gives a wrong verdict, on this machine."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from workbench.benchmarks.scorecard import Scorecard
from workbench.experiment import Experiment, Results, Variant, compare, grid


def score_paired_trials(card: Scorecard, trials: int) -> None:
    """Each trial times 100 softmaxes against 100, against 105 and against 103, by the defaults."""
    same, five, three = (_verdicts(trials, times) for times in (100, 105, 103))
    false = same.count("faster") + same.count("slower")
    false += sum(each.count("faster") + each.count("same") for each in (five, three))
    card.rate("false verdicts", false, 3 * trials, at_most=1)
    card.rate("identical variants called the same", same.count("same"), trials, at_least=80)
    card.rate("a 5% difference found", five.count("slower"), trials, at_least=95)
    card.rate("a 3% difference found", three.count("slower"), trials, at_least=70)


def _verdicts(trials: int, times: int) -> list[str]:
    results = Experiment(
        "calibration",
        cases=grid(trial=range(trials)),
        inputs=lambda trial: (torch.randn(16 << trial % 2, 1024),),
        variants={"old": _repeated(100), "new": _repeated(times)},
        reference=_reference,
    ).run(ceilings=False)
    return list(_require_whole(results).speedup("old")["verdict"])


def score_reruns(card: Scorecard, reruns: int) -> None:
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
    for rows, comparisons in ((2, parts), (2 * len(sizes), pairs)):
        alarms = sum(not compare(old, new).ok for old, new in comparisons)
        event = f"false alarms between reruns, {rows} rows a comparison"
        card.rate(event, alarms, len(comparisons), at_most=5)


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
