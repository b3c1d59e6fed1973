"""A resumed store runs one case again, which shows the edits that its code does not."""

import json
import os
import runpy
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling
from workbench.experiment.storage import identity

NEARLY_TWO = 2 + 2**-22
HIDDEN = {
    "environment": lambda x: x * float(os.environ["FACTOR"]),
    "file": lambda x: x * json.loads(Path("factor.json").read_text()),
    "runpy": lambda x: runpy.run_path("helper.txt")["f"](x),
    "getattr": lambda x: vars(json)["hidden"](x),
}


@pytest.fixture
def edit(tmp_path, monkeypatch):
    def edit(factor):
        monkeypatch.setenv("FACTOR", str(factor))
        Path("factor.json").write_text(str(factor))
        Path("helper.txt").write_text(f"f = lambda x: x * {factor}")
        monkeypatch.setattr(json, "hidden", lambda x: x * factor, raising=False)

    monkeypatch.chdir(tmp_path)
    edit(2)
    return edit


def run(variant, **options):
    return doubling({"a": variant}, sizes=[1, 64]).run(store="store", **QUICK | options)


@pytest.mark.parametrize("way", HIDDEN)
def test_an_edit_that_the_code_does_not_show_is_refused(edit, way):
    first = run(HIDDEN[way])
    edit(3)
    with pytest.raises(ValueError, match="variant 'a' passed in n=64, and is now wrong"):
        run(HIDDEN[way])
    edit(NEARLY_TWO)
    with pytest.raises(ValueError, match="variant 'a' now gives another output in n=64"):
        run(HIDDEN[way])
    edit(2)
    assert run(HIDDEN[way]).frame.equals(first.frame)


def test_a_version_excuses_another_output_but_not_a_wrong_one(edit):
    variant = wb.Variant(HIDDEN["file"], version=1)
    first = run(variant)
    edit(NEARLY_TWO)
    assert run(variant).frame.equals(first.frame)
    edit(3)
    with pytest.raises(ValueError, match="is now wrong"):
        run(variant)


def test_an_output_that_is_never_the_same_twice_still_resumes(edit):
    def jittery(x):
        noise = torch.frombuffer(bytearray(os.urandom(len(x))), dtype=torch.uint8) % 2
        return torch.where(noise.bool(), x + x, (x + x).nextafter(x))

    first = run(jittery)
    assert first.ok
    assert run(jittery).frame.equals(first.frame)


def test_a_worker_does_the_check_and_leaves_out_what_crashed(edit):
    experiment = doubling({"a": HIDDEN["file"], "b": lambda x: os._exit(Path("ran").touch() or 1)})
    assert list(experiment.run(store="s", isolate=True, **QUICK).frame.status) == ["ok", "crashed"]
    Path("ran").unlink()
    edit(3)
    with pytest.raises(ValueError, match="is now wrong"):
        experiment.run(store="s", isolate=True, **QUICK)
    assert not Path("ran").exists()


def test_a_tuning_checks_its_final_again(edit):
    def tune():
        task = {"inputs": lambda: torch.randn(8), "reference": lambda x: 2 * x.double()}
        function = lambda x, a: a * HIDDEN["file"](x) / a  # noqa: E731
        return wb.tune(function, {"a": [1, 2]}, store="store", **task, **QUICK)

    assert tune().best() == tune().best()
    edit(3)
    with pytest.raises(ValueError, match=r"'a=\d' passed in the one case, and is now wrong"):
        tune()


def test_without_a_store_the_code_is_not_walked_and_so_cannot_be_resumed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(identity.sources, "is_users_file", lambda file: pytest.fail("it walked"))
        doubling().run(**QUICK).save(tmp_path)
    with pytest.raises(ValueError, match="saved from a run without store="):
        doubling().run(store=tmp_path, **QUICK)
