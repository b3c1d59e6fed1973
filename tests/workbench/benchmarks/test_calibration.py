import re

import pytest

from workbench.cli.main import main


@pytest.mark.slowest
def test_it_reports_its_rates_and_exits_by_them(capsys):
    status = main(["bench", "calibration", "--trials", "1", "--reruns", "2", "--operators", "1"])
    printed = capsys.readouterr().out
    trials = re.findall(r"\d+ of (\d+)", printed.partition("FAILED")[0])
    assert " ".join(trials) == "6 30 3 21 3 1 1 1 12 2"
    assert status == ("MISSED" in printed)


def test_too_few_reruns_are_refused(capsys):
    assert main(["bench", "calibration", "--reruns", "1"]) == 2
    assert "--reruns 1" in capsys.readouterr().err
