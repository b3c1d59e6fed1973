"""Liger and flash-linear-attention from PyPI, unchanged. The checks are in `library_checks`."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PACKAGES = {"liger_kernel": "liger-kernel", "fla": "fla-core"}

pytestmark = [
    pytest.mark.slowest,
    pytest.mark.parametrize("library", PACKAGES),
    pytest.mark.parametrize("target", ["sm_90", "gfx950"]),
]


def check(library, target, task):
    if find_spec(library) is None:  # Importing it here would fix its branches for no GPU.
        pytest.skip(f"needs {PACKAGES[library]}")
    command = [sys.executable, "-m", "tests.library_checks", library, target, task]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]


def test_operators_match_float64_and_take_the_targets_branches(library, target):
    check(library, target, "match")


def test_inspect_lists_every_launch_forward_and_backward(library, target):
    check(library, target, "inspect")
