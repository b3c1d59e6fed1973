"""How often the harness gives a wrong verdict, on this machine and with its real clock."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from workbench.experiment import Experiment, Results, Variant, compare, grid

MOST_FALSE_ALARMS, LEAST_FOUND = 0.05, 0.90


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


def paired_rates(trials: int) -> list[Rate]:
    """Each trial times ten softmaxes against ten, and against eleven."""
    results = Experiment(
        "calibration",
        cases=grid(trial=range(trials)),
        inputs=lambda trial: (torch.randn(64 << trial % 2, 1024),),
        variants={"ten": _repeated(10), "ten again": _repeated(10), "eleven": _repeated(11)},
        reference=_reference,
    ).run(ceilings=False)
    _require_whole(results)
    verdicts = results.speedup("ten").groupby("variant")["verdict"]
    false = int(verdicts.get_group("ten again").isin(["faster", "slower"]).sum())
    found = int((verdicts.get_group("eleven") == "slower").sum())
    return [
        Rate("identical variants called faster or slower", false, trials, 0, MOST_FALSE_ALARMS),
        Rate("a 10% difference found", found, trials, at_least=LEAST_FOUND),
    ]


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
