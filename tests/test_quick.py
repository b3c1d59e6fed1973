"""What `make quick` runs, and that it leaves no package out."""

from tests import quick
from tests.processes import python

SAMPLE = """
import pytest, subprocess, sys
@pytest.mark.parametrize("n", [1, 2])
def test_cases(n): assert n == 1
@pytest.mark.slow
def test_marked(): assert False
def test_process(): subprocess.run([sys.executable, "-c", "1 / 0"], check=True)
"""


def test_every_package_has_tests():
    files = [path.relative_to(quick.ROOT) for path in quick.ROOT.glob("tests/**/test_*.py")]
    assert quick.untouched(files) == []
    others = [file for file in files if "tuning" not in file.parts]
    assert quick.untouched(others) == ["workbench.tuning"]


def test_it_runs_first_cases_that_are_not_slow_and_start_no_python(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    assert "1 passed, 1 skipped" in python("-m", "pytest", "-p", "tests.quick", str(tmp_path))
