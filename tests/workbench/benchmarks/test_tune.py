from workbench.cli.main import main


def test_without_the_recorded_spaces_it_says_so_and_runs_the_live_one(capsys):
    assert main(["bench", "tune", "--quick"]) == 0
    printed = capsys.readouterr().out
    assert "To replay both recorded spaces" in printed
    assert "A Numba matmul, 8 configurations" in printed
    assert "× the best, in" in printed


def test_a_missing_folder_is_refused(tmp_path, capsys):
    assert main(["bench", "tune", "--data", str(tmp_path / "none")]) == 2
    assert "is not a folder" in capsys.readouterr().err
