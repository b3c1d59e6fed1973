import os
import sys

import pytest

from workbench.cli.main import main
from workbench.reporting import shipped


@pytest.fixture
def launched(monkeypatch, tmp_path):
    command = []

    def replace_process(_, arguments):
        command.extend(arguments)
        sys.exit(0)

    monkeypatch.setattr(os, "execv", replace_process)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "")  # It is put back afterwards.
    return command


def test_a_checkout_opens_in_place_with_the_options_given(launched, tmp_path):
    assert main(["lab", "--no-browser", "--port", "9000", "--", "--debug"]) == 0
    assert launched[:3] == [sys.executable, "-m", "jupyterlab"]
    folder = f"--notebook-dir={shipped.checkout() / 'notebooks'}"
    first = "--LabApp.default_url=/lab/tree/own_kernel.ipynb"
    assert set(launched[3:]) >= {folder, first, "--debug", "--no-browser", "--port=9000"}
    assert not list(tmp_path.iterdir())


def test_root_is_told_how(launched, monkeypatch, capsys):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    main(["lab"])
    assert "make lab ARGS=--allow-root" in capsys.readouterr().err
    main(["lab", "--allow-root"])
    assert ("--allow-root" in launched, capsys.readouterr().err) == (True, "")


def test_a_wheel_opens_a_copy_and_keeps_edits(launched, tmp_path, monkeypatch):
    installed, copy = tmp_path / "site" / "notebooks", tmp_path / "workbench-notebooks"
    installed.mkdir(parents=True)
    monkeypatch.setattr(shipped, "PACKAGE", installed.parent)
    (installed / "a.ipynb").write_text("shipped")
    assert main(["lab"]) == 0
    assert f"--notebook-dir={copy}" in launched

    (copy / "a.ipynb").write_text("edited")
    (installed / "b.ipynb").write_text("new")
    assert main(["lab"]) == 0
    assert [path.read_text() for path in sorted(copy.iterdir())] == ["edited", "new"]


def test_a_folder_that_cannot_be_made_is_a_wrong_call(launched, tmp_path, capsys):
    (tmp_path / "file").write_text("")
    assert main(["lab", "--dir", "file"]) == 2
    assert "pass another --dir" in capsys.readouterr().err
    assert not launched
