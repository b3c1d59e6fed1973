import math

import pytest

from workbench.benchmarks import lanes as bench
from workbench.cli.main import main


@pytest.mark.parametrize("name", bench.TASKS)
def test_each_task_gets_its_right_answer(name):
    assert bench.TASKS[name][0]()


@pytest.mark.parametrize(
    ("right", "limit", "verdict", "status"),
    [(True, math.inf, "met", 0), (False, math.inf, "FAILED: task", 1), (True, 0, "MISSED", 0)],
)
def test_only_a_wrong_answer_fails(monkeypatch, capsys, right, limit, verdict, status):
    monkeypatch.setattr(bench, "TASKS", {"task": (lambda: right, limit)})
    assert main(["bench", "lanes"]) == status
    assert capsys.readouterr().out.rstrip().endswith(verdict)
