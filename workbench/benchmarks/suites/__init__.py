"""Run a seeded sample of a checkout's tests under `pytest --emulate`, and group them by cause."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from workbench.arguments import UsageError
from workbench.emulator.options import CONFIGS
from workbench.machine import this_machine
from workbench.triton_support.targets import DEFAULT_TARGET, TARGETS

_OF_A_CHECKOUT = (".git", "pyproject.toml", "setup.py")
_NO_TESTS = 5  # This is pytest's exit status. Those from 2 to 4 mean that it could not go on.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a test file, or a folder of them")
    add("--target", choices=TARGETS, default=DEFAULT_TARGET.name)
    add("--sample", type=int, default=100, metavar="N", help="skipped tests are not among the N")
    add("--seed", type=int, default=0, help="decides the sample")
    add("--budget", type=float, default=30, metavar="SECONDS", help="for a test, on one thread")
    add("--configs", choices=CONFIGS, default="cover", help="which of an autotuner's to run")
    add("--out", type=Path, metavar="FILE", help="write each outcome there, as a line of JSON")
    parser.epilog = (
        "This runs the checkout's code. PYTEST_ADDOPTS passes more options to pytest. "
        "Exit status 1 if no test ran, or pytest could not go on."
    )


def run(arguments: argparse.Namespace) -> int:
    for path in arguments.paths:
        if not path.exists():
            raise UsageError(f"there is no {path}.")
    if arguments.sample < 1:
        raise UsageError(f"--sample {arguments.sample} leaves no test; pass 1 or more.")
    with tempfile.TemporaryDirectory() as folder:
        log = (arguments.out or Path(folder, "outcomes.jsonl")).resolve()
        try:
            log.touch(exist_ok=False)
        except OSError as error:
            raise UsageError(f"--out {arguments.out}: {error.strerror}.") from None
        done = _run_pytest(arguments, log)
        outcomes = [json.loads(line) for line in log.read_text("utf-8").splitlines()]
    if has_broken := done.returncode not in (0, 1, _NO_TESTS):
        print(done.stdout[-4000:], file=sys.stderr)
    frame = pd.DataFrame(outcomes, columns=["test", "outcome", "cause", "seconds", "text"])
    print(f"{arguments.target}, seed {arguments.seed}, {this_machine().label}\n{_describe(frame)}")
    return int(has_broken or _counted(frame).empty)


def _run_pytest(arguments: argparse.Namespace, log: Path) -> "subprocess.CompletedProcess[str]":
    paths = [path.resolve() for path in arguments.paths]
    common = Path(os.path.commonpath([x if x.is_dir() else x.parent for x in paths]))
    roots = (x for x in (common, *common.parents) if any((x / n).exists() for n in _OF_A_CHECKOUT))
    options = {
        "emulate": arguments.target,
        "emulate-budget": arguments.budget,
        "emulate-configs": arguments.configs,
        "sample-size": arguments.sample,
        "sample-seed": arguments.seed,
        "sample-log": log,
        "maxfail": 0,
        "tb": "short",
    }
    command = [sys.executable, "-m", "pytest", "-p", f"{__name__}.sampling"]
    command += [f"--{name}={value}" for name, value in options.items()]
    command += ["--continue-on-collection-errors", "-q", *map(str, paths)]
    # Some suites take their parameters from sets, whose order would change the sample.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    return subprocess.run(
        command,
        cwd=next(roots, common),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _counted(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[~frame.outcome.isin(["skipped", "not collected"])]


def _describe(frame: pd.DataFrame) -> str:
    counted, skipped = _counted(frame), (frame.outcome == "skipped").sum()
    passed = (counted.outcome == "passed").sum()
    lines = [
        f"{passed:,} of {len(counted):,} tests passed ({passed / len(counted):.1%})."
        if len(counted)
        else "No test ran."
    ]
    lines += [f"The suite itself skipped {skipped:,} more."] * bool(skipped)
    shown = frame[(frame.cause != "") & (frame.outcome != "skipped")]
    groups = shown.groupby(["outcome", "cause"]).test
    for (outcome, cause), tests in sorted(groups, key=lambda group: -len(group[1])):
        lines += [f"{len(tests):6,} {outcome}: {cause}", f"{'':7}such as {tests.iloc[0]}"]
    return "\n".join(lines)
