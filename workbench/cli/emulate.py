"""Run a script, or a module, under `wb.emulate`, and print what was found."""

import argparse
import importlib.util
import runpy
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from workbench.arguments import UsageError
from workbench.emulator.emulation import checked_options, users_emulation
from workbench.emulator.options import CONFIGS
from workbench.triton_support.targets import DEFAULT_TARGET, TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, default=DEFAULT_TARGET.name)
    parser.add_argument(
        "--programs", type=int, metavar="N", help="run N programs of each launch, for the checks"
    )
    parser.add_argument(
        "--configs", choices=CONFIGS, default="cover", help="which of an autotuner's to run"
    )
    parser.add_argument(
        "--waive", action="append", default=[], metavar="KIND", help="leave out a kind of finding"
    )
    parser.add_argument("--seed", type=int, default=0, help="decides the second order of a launch")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]")
    parser.epilog = "Exit status 1 on an error finding or an exception; otherwise the script's own."


def run(arguments: argparse.Namespace) -> int:
    if not arguments.words:
        raise UsageError("name a script, or a module after -m.")
    script = arguments.words[0]
    if not (arguments.is_module or Path(script).exists()):
        raise UsageError(f"there is no file {script}; for a module, write -m {script}.")
    folder = Path.cwd() if arguments.is_module else Path(script).resolve().parent
    try:
        options = checked_options(
            arguments.target, arguments.configs, arguments.programs, arguments.waive, arguments.seed
        )
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    gpu = users_emulation(replace(options, counts=False))

    with patch.multiple(sys, argv=arguments.words, path=[str(folder), *sys.path]):
        if arguments.is_module and not importlib.util.find_spec(script.partition(".")[0] or "_"):
            raise UsageError(f"there is no module {script}.")
        with gpu:
            status = _run_as_main(script, arguments.is_module)
    sys.stdout.flush()
    print(f"{gpu!r}\nAny time that the script has measured is the emulator's.", file=sys.stderr)
    return 1 if gpu.findings.errors else status


def _run_as_main(script: str, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0
