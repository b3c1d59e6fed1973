import math

import pytest

from workbench.cli.bench import lanes as bench
from workbench.cli.main import main


@pytest.mark.parametrize("name", bench.TASKS)
def test_each_task_gets_its_right_answer(name):
    assert bench.TASKS[name][0]()


@pytest.mark.parametrize(
    ("right", "limit", "verdict", "status"),
    [(True, math.inf, "ok", 0), (False, math.inf, "WRONG", 1), (True, 0, "TOO SLOW", 1)],
)
def test_the_verdict_sets_the_exit_status(monkeypatch, capsys, right, limit, verdict, status):
    monkeypatch.setattr(bench, "TASKS", {"task": (lambda: right, limit)})
    assert main(["bench", "lanes"]) == status
    assert capsys.readouterr().out.rstrip().endswith(verdict)
