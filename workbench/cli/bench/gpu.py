"""Check and time the Triton kernels on this machine's GPU, storing each case as it finishes."""

import argparse
import zipfile
from pathlib import Path

import filelock
import pandas as pd
import torch

from workbench.arguments import UsageError
from workbench.experiment.analysis.tables import as_text, for_reading
from workbench.studies import gpu, gpu_results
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
        "--pack", type=Path, metavar="FILE", help="after each part, put all of DIR in one zip file"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="discard what those parts had stored"
    )
    parser.epilog = "Exit status 1 if a kernel is wrong or fails, and 2 without a GPU."


def run(arguments: argparse.Namespace) -> int:
    device = _find_gpu()
    folder, chosen = arguments.out, arguments.only or gpu_results.PARTS
    if arguments.pack:
        _check_pack(arguments.pack)

    def show(title: str, frame: pd.DataFrame) -> None:
        print(as_text(for_reading(frame, []), [title], rows=None), end="\n\n", flush=True)

    all_ok = True
    try:
        for results in gpu.run(gpu.Plan(), device, folder, chosen, overwrite=arguments.overwrite):
            all_ok &= results.ok
            if arguments.pack:
                gpu_results.pack(folder, arguments.pack)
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
    print(gpu_results.describe_correctness(parts))
    print(f"To chart them: workbench report gpu_results -p folder {arguments.pack or folder}")
    return int(not all_ok)


def _check_pack(file: Path) -> None:
    """Before the run, whose minutes on a GPU are dear."""
    if not file.parent.is_dir():
        raise UsageError(f"--pack {file}: the folder {file.parent} does not exist.")
    if file.exists() and not zipfile.is_zipfile(file):
        raise UsageError(f"--pack {file} exists, and is no zip file; name a new file.")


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
