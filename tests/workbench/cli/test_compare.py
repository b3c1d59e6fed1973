import pytest

from tests.experiments import made_up
from workbench.cli.main import main


@pytest.fixture
def runs(tmp_path):
    made_up({"a": [1e-3, 1e-3]}, machine="old box").save(tmp_path / "old")
    made_up({"a": [1e-3, 2e-3]}, machine="new box").save(tmp_path / "new")
    return str(tmp_path / "old"), str(tmp_path / "new")


def test_a_regression_exits_1_and_an_improvement_0(runs, capsys):
    assert main(["compare", *runs]) == 1
    printed = capsys.readouterr().out
    assert "slower" in printed
    assert "model was old box, and is new box" in printed
    assert main(["compare", *reversed(runs)]) == 0


def test_exports(runs, tmp_path, capsys):
    csv, chart = tmp_path / "out" / "rows.csv", tmp_path / "chart.png"
    assert main(["compare", *runs, "--markdown", "--csv", str(csv), "--chart", str(chart)]) == 1
    assert "| slower |" in capsys.readouterr().out
    assert len(csv.read_text().splitlines()) == 3
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_missing_folder_is_a_wrong_call(runs, tmp_path, capsys):
    assert main(["compare", runs[0], str(tmp_path / "nowhere")]) == 2
    assert "nowhere" in capsys.readouterr().err


def test_every_row_is_printed(tmp_path, capsys):
    made_up({"a": [1.0] * 70}, rounds=3).save(tmp_path / "old")
    made_up({"a": [9.0] * 70}, rounds=3).save(tmp_path / "new")
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == 1
    assert capsys.readouterr().out.count("  slower") == 70
