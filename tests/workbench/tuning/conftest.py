import random
from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from workbench.experiment.timing import pools, rounds


class Clock:
    """Time that passes only as the configurations say, so that verdicts are the same anywhere."""

    def __init__(self):
        self.now, self.calls, self._random = 0.0, [], random.Random(0)

    def spend(self, milliseconds, noise=0.005):
        self.now += milliseconds / 1e3 * self._random.lognormvariate(0, noise)

    def tune(self, milliseconds, space, answer=lambda x, **config: x + x, noise=0.005, **options):
        """The right answer is twice the input."""

        def function(x, **config):
            self.calls.append(config)
            self.spend(milliseconds(**config), noise)
            return answer(x, **config)

        usual = {"inputs": lambda: torch.randn(8), "reference": lambda x: 2 * x.double()}
        return wb.tune(function, space, **usual | {"ceilings": False} | options)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(rounds, "perf_counter", lambda: clock.now)
    # The order of a round decides who gets which noise.
    monkeypatch.setattr(rounds, "random", SimpleNamespace(Random=lambda: random.Random(0)))
    monkeypatch.setattr(pools, "running_threads", set)
    return clock
