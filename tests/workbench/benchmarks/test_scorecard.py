import math

import pytest
import torch

import workbench as wb
from workbench.benchmarks.scorecard import Scorecard


def test_a_missed_target_of_speed_is_named_and_does_not_fail(capsys):
    card = Scorecard()
    card.at_least("high", 1, 2)
    card.at_most("low", 1, 2)
    card.at_most("absent", math.nan, 2)
    assert card.finish() == 0
    verdicts = [line.split("×")[-1].strip() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert verdicts == ["MISSED", "met", "not measured"]


def test_a_wrong_variant_fails(capsys):
    card, variants = Scorecard(), {"ours": torch.zeros_like}
    experiment = wb.Experiment(
        "exp", cases=[{}], inputs=lambda: (torch.randn(9),), variants=variants, reference=torch.exp
    )
    card.run(experiment, "ours")
    assert card.finish() == 1
    assert "FAILED: exp" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("count", "target", "status"),
    [(5, {"at_most": 5}, 0), (6, {"at_most": 5}, 1), (89, {"at_least": 90}, 1)],
)
def test_a_rate_is_required_even_in_a_quick_run(count, target, status):
    card = Scorecard(quick=True)
    card.rate("found", count, 100, **target)
    assert card.finish() == status
