"""Open the notebooks in JupyterLab.

A checkout's notebooks open in place. An installed workbench opens a copy, to which it adds
missing notebooks and in which it never overwrites one.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from workbench.arguments import UsageError
from workbench.reporting import shipped

DEFAULT_COPY = Path("workbench-notebooks")
FIRST = "own_kernel.ipynb"
_CONFIG = Path(__file__).with_name("lab_config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir", type=Path, help=f"open a copy in this folder (when installed: {DEFAULT_COPY})"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--port", type=int, help="the port to listen on")
    parser.add_argument("--allow-root", action="store_true", help="as in a container")
    parser.add_argument("jupyter", nargs="*", metavar="-- OPTION", help="passed on to JupyterLab")


def run(arguments: argparse.Namespace) -> int:
    shipped.require("jupyterlab")
    if arguments.dir is None and shipped.checkout():
        folder = shipped.folder()
    else:
        folder = _copy_notebooks(arguments.dir or DEFAULT_COPY)
    command = [sys.executable, "-m", "jupyterlab", f"--notebook-dir={folder}", *arguments.jupyter]
    if (folder / FIRST).exists() and not any("default_url" in word for word in arguments.jupyter):
        command.append(f"--LabApp.default_url=/lab/tree/{FIRST}")
    # Charts follow the dark theme, and widgets are saved, so that they show after a restart.
    command.append("--custom-css")
    folders = [os.environ.get("JUPYTER_CONFIG_PATH"), str(_CONFIG)]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, folders))
    if arguments.allow_root:
        command.append("--allow-root")
    if arguments.no_browser:
        command.append("--no-browser")
    if arguments.port is not None:
        command.append(f"--port={arguments.port}")
    if os.name == "posix" and os.geteuid() == 0 and "--allow-root" not in command:
        advice = "pass --allow-root, as in `make lab ARGS=--allow-root`"
        print(f"JupyterLab runs as root only if it is told to; {advice}.", file=sys.stderr)
    print(f"Opening {folder}", flush=True)
    # JupyterLab takes this process over, so that Ctrl-C and the exit status are its own.
    os.execv(sys.executable, command)


def _copy_notebooks(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in shipped.notebooks().values():
            if not os.path.lexists(target := folder / source.name):
                shutil.copyfile(source, target)
    except OSError as error:
        raise UsageError(
            f"cannot copy the notebooks to {folder} ({error.strerror}); pass another --dir."
        ) from error
    return folder.resolve()
