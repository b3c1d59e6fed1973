import re

from workbench.cli.main import main
from workbench.studies.calibration import Rate


def test_it_reports_its_rates_and_exits_by_them(capsys):
    status = main(["bench", "calibration", "--trials", "1", "--reruns", "2", "--operators", "1"])
    printed = capsys.readouterr().out
    assert re.findall(r"\d+ of (\d+)", printed) == ["6", "18", "3", "1", "1", "1", "12", "2"]
    assert status == ("MISSED" in printed)


def test_a_rate_is_held_to_its_target():
    assert Rate("false", 5, 100, at_most=0.05).ok
    assert not Rate("false", 6, 100, at_most=0.05).ok
    assert not Rate("found", 89, 100, at_least=0.9).ok


def test_too_few_reruns_are_refused(capsys):
    assert main(["bench", "calibration", "--reruns", "1"]) == 2
    assert "--reruns 1" in capsys.readouterr().err
