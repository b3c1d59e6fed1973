import random

import pytest
import torch

import workbench as wb
from tests.experiments import time_by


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
    time_by(clock, monkeypatch)
    return clock
