"""`workbench bench suites` on a checkout of our own making."""

import json

import pytest

from tests.workbench.test_pytest_plugin import KERNELS
from workbench.cli.main import main

TESTS = """
import pytest
from doubling import double

@pytest.mark.parametrize("n", [9, 10, 11])
def test_right(n):
    assert double(n).sum() == 2 * n

@pytest.mark.parametrize("n", [9, 10])
def test_overrun(n):
    double(n, 1)

@pytest.mark.parametrize("n", [9, 10])
def test_raises(n):
    raise ValueError(f"{n} is no size")

@pytest.mark.parametrize("n", range(20))
def test_skipped(n):
    pytest.skip("not for this card")

def test_hungry():
    raise MemoryError
"""


@pytest.mark.slowest
def test_outcomes_by_cause(tmp_path, capsys):
    (tmp_path / "tests").mkdir()
    (tmp_path / "pyproject.toml").write_text('[tool.pytest.ini_options]\naddopts = "-x -n 2"')
    (tmp_path / "doubling.py").write_text(KERNELS)
    (tmp_path / "tests/test_it.py").write_text(TESTS)
    (tmp_path / "tests/test_lost.py").write_text("import absent")
    words = ["bench", "suites", str(tmp_path / "tests"), "--out"]
    assert main([*words, str(tmp_path / "all")]) == 0
    printed = capsys.readouterr().out
    for line in (
        "3 of 8 tests passed (37.5%).",
        "The suite itself skipped 20 more.",
        "2 failed: out_of_bounds in kernel, doubling.py:7",
        "2 failed: ValueError: N is no size",
        "1 over budget: it needs more than",
        "1 not collected: ModuleNotFoundError: No module named 'absent'",
    ):
        assert line in printed

    assert main([*words, str(tmp_path / "some"), "--sample", "3"]) == 0
    assert " of 3 tests passed" in capsys.readouterr().out
    whole, sample = (
        [json.loads(line)["test"] for line in (tmp_path / name).read_text().splitlines()]
        for name in ("all", "some")
    )
    assert sample == whole[: len(sample)] != sorted(sample)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["absent"], "no absent"),
        ([".", "--sample", "0"], "no test"),
        ([".", "--out", "."], "exists"),
    ],
)
def test_wrong_calls(words, said, capsys):
    assert main(["bench", "suites", *words]) == 2
    assert said in capsys.readouterr().err
