"""Check and time the Triton kernels on this machine's GPU, storing each case as it finishes."""

import argparse
from functools import partial
from pathlib import Path

import filelock
import pandas as pd
import torch

from workbench.arguments import UsageError
from workbench.benchmarks.gpu import experiments
from workbench.benchmarks.scorecard import Scorecard, add_options
from workbench.experiment.analysis.tables import as_text, for_reading
from workbench.studies import gpu_results
from workbench.triton_support import require_triton


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu-results"),
        metavar="DIR",
        help="where to store the results; an unfinished run there goes on (default: %(default)s)",
    )
    parser.add_argument(
        "--only", nargs="+", choices=gpu_results.PARTS, metavar="PART", help="of %(choices)s"
    )
    parser.add_argument(
        "--pack",
        type=Path,
        metavar="FILE",
        help="after each case, put all of DIR in one zip file; a run that it holds goes on",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="discard what those parts had stored"
    )
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    device = _find_gpu()
    folder, file, chosen = arguments.out, arguments.pack, arguments.only or gpu_results.PARTS
    if file and not file.parent.is_dir():
        raise UsageError(f"--pack {file}: the folder {file.parent} does not exist.")
    pack = partial(gpu_results.pack, folder, file) if file else None

    def show(title: str, frame: pd.DataFrame) -> None:
        print(as_text(for_reading(frame, []), [title], rows=None), end="\n\n", flush=True)

    card = Scorecard()
    try:
        if file and file.exists():
            gpu_results.unpack(file, folder, discarded=chosen if arguments.overwrite else ())
        for results in experiments.run(
            experiments.Plan(),
            device,
            folder,
            chosen,
            overwrite=arguments.overwrite,
            after_each_case=pack,
        ):
            card.check(results.name, results.ok)
            if pack:  # Also where every case was stored already.
                pack()
            if results.name == "correctness" and results.ceilings:
                print(results.ceilings, end="\n\n")
            print(results, end="\n\n", flush=True)
            if baseline := gpu_results.BASELINES.get(results.name):
                show(f"Speedup over {baseline}", results.speedup(baseline))
        parts = gpu_results.load_parts(folder)
    except (OSError, ValueError) as error:
        raise UsageError(str(error).replace("overwrite=True", "--overwrite")) from error
    except RuntimeError as error:
        if isinstance(error.__context__, filelock.Timeout):  # Another run holds the folder.
            raise UsageError(str(error)) from error
        raise

    if "widths" in parts:
        targets = gpu_results.targets(parts)
        show(gpu_results.describe_targets(targets), targets)
        met = 100 * (targets["target"] == "met").mean()
        card.at_least("widths that meet the targets for an H100", met, 100, "%")
    print(gpu_results.describe_correctness(parts))
    print(f"To chart them: workbench report gpu_results -p folder {file or folder}")
    return card.finish(str(next(iter(parts.values())).machines["model"].iloc[0]))


def _find_gpu() -> str:
    if not torch.cuda.is_available():
        raise UsageError(
            "torch sees no GPU here, so there is nothing to time. "
            "`wb.inspect` shows the kernels' compiled code without one."
        )
    try:
        require_triton()
    except ImportError as error:
        raise UsageError(str(error)) from error
    return f"cuda:{torch.cuda.current_device()}"
