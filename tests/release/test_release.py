"""Programs that were written against the last release keep working."""

import json
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests.release import surface
from workbench.cli.main import main
from workbench.reporting import shipped

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())
# A call that leaves out `rounds` asks for a verdict, and now gets the rounds that one takes.
for parameter in RELEASED["workbench:Experiment.run"]["parameters"]:
    parameter[2] = "None" if parameter[0] == "rounds" else parameter[2]
# These now default to the format's own, which for MXFP4 is what they were.
for name in ("MXTensor", "quantize", "revealing_operands", "save"):
    for parameter in RELEASED[f"workbench.mx:{name}"]["parameters"]:
        if parameter[0] in ("block", "scale_rule", "layout"):
            parameter[2] = "None"


def breaks(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or mean the same."""
    for place, (name, kind, default) in enumerate(old):
        now = next((each for each in new if each[0] == name), None)
        if now is None:
            return f"{name} is gone"
        if now[1] not in (kind, "POSITIONAL_OR_KEYWORD") or (
            "POSITIONAL" in kind and new[place] != now
        ):
            return f"{name} has moved"
        if default not in (None, now[2]):
            return f"the default of {name} has changed"
    known = {name for name, *_ in old}
    required = [n for n, kind, d in new if n not in known and d is None and "VAR" not in kind]
    return f"{required[0]} is new, and has no default" if required else None


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, None),
        (lambda b, a=1: 0, "a has moved"),
        (lambda a, *, b=1: 0, "b has moved"),
        (lambda a, b=2: 0, "the default of b has changed"),
        (lambda a: 0, "b is gone"),
        (lambda a, b=1, *, c: 0, "c is new, and has no default"),
    ],
)
def test_what_counts_as_a_break(function, reason):
    assert breaks(surface.parameters(lambda a, b=1: 0), surface.parameters(function)) == reason


def test_names_and_signatures():
    pytest.importorskip("triton")
    broken = {}
    for name, old in RELEASED.items():
        if name.startswith("$"):
            continue
        value = surface.resolve(name)
        if old["parameters"] is not None:
            broken[name] = breaks(old["parameters"], surface.parameters(value))
        if "members" in old and (gone := set(old["members"]) - set(surface.members(value))):
            broken[name] = f"{gone} are gone"
    assert {name: reason for name, reason in broken.items() if reason} == {}


def test_commands_and_flags():
    flags = surface.flags()
    for name, old in RELEASED.items():
        if name.startswith("$"):
            assert set(old) <= set(flags[name[2:]]), name


@pytest.mark.parametrize(
    "copy", sorted(surface.NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem
)
def test_users_copies_of_the_notebooks(copy, tmp_path):
    """Where its code is still the shipped one's, that one's test has run it."""
    current = shipped.notebooks().get(copy.stem)
    if current is None or surface.code_of(current) != surface.code_of(copy):
        options = ["-p", "size", "small", "--out", str(tmp_path)]
        if copy.stem == "gpu_results":
            timings = pd.DataFrame({"variant": ["scalar", "vector"], "seconds": [2, 1]})
            wb.Results.from_frame(timings, bytes=8, flops=5).save(tmp_path / "gpu" / "vectors")
            options += ["-p", "folder", str(tmp_path / "gpu")]
        assert main(["report", str(copy), *options]) == 0
