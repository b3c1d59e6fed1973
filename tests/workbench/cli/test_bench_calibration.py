import re

from workbench.cli.main import main
from workbench.studies.calibration import Rate


def test_it_reports_four_rates_and_exits_by_them(capsys):
    status = main(["bench", "calibration", "--trials", "2", "--reruns", "2"])
    printed = capsys.readouterr().out
    assert re.findall(r"\d+ of (\d+)", printed) == ["2", "2", "12", "2"]
    assert status == ("MISSED" in printed)


def test_a_rate_is_held_to_its_target():
    assert Rate("false", 5, 100, at_most=0.05).ok
    assert not Rate("false", 6, 100, at_most=0.05).ok
    assert not Rate("found", 89, 100, at_least=0.9).ok


def test_too_few_reruns_are_refused(capsys):
    assert main(["bench", "calibration", "--reruns", "1"]) == 2
    assert "--reruns 1" in capsys.readouterr().err
