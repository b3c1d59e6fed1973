"""Read the manual's fenced blocks, and run them as a reader would.

    ```python     runs, in one namespace a page. If its first line is `# name.py`, it is that file.
    ```diff       edits the file that was shown last.
    ```console    is one command after a `$`, and what it prints.
    ```text       is what the Python block before it prints.
    ```yaml       is a CI job, whose pytest steps must pass.
    ```sh         needs a GPU, a cluster or minutes, so its commands are only parsed.

Output may be wrapped at any space, and `…` stands for text that is left out or that depends on the
machine.
"""

import importlib.metadata
import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from workbench.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


class Block(NamedTuple):
    language: str
    text: str


class Output(NamedTuple):
    shown: str
    printed: str

    def agrees(self):
        shown, printed = (" ".join(text.split()) for text in self)
        parts = (re.escape(part.strip()) for part in shown.split("…"))
        return re.fullmatch(".*".join(parts), printed) is not None


def blocks(page):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [Block(*each) for each in found]


def follow(page, *, commands=True):
    """Run a page's examples in the current folder, and yield each output that it shows."""
    namespace, file, printed = {"__name__": "__main__"}, None, None
    for number, (language, text) in enumerate(blocks(page)):
        if language == "python" and (name := re.match(r"# (\w+\.py)\n", text)):
            file = Path(name[1])
            file.write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            printed = _run_python(text, Path(f"block{number}").resolve(), namespace)
        elif language == "diff":
            _edit(file, text, namespace)
        elif language == "console" and commands:
            command, shown = text.removeprefix("$ ").split("\n", 1)
            yield Output(shown, _run_command(*shlex.split(command)))
        elif language == "text":
            yield Output(text, printed)
        elif language == "yaml" and commands:
            for command in re.findall(r"- run: (pytest .*)", text):
                yield Output("… = 1 passed in …", _run_command(*shlex.split(command)))
        elif language == "sh":
            for line in text.splitlines():
                _parse(*shlex.split(re.sub(r"^\w+=\S+ |^python -m | &$", "", line), comments=True))
        elif language:  # A block without one is a diagram.
            assert language in ("console", "yaml"), f"nothing runs the {language!r} block of {page}"


def _parse(program, *arguments):
    """Raise unless the program takes these arguments."""
    if program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, capture_output=True, check=True)
    elif program == "dask":
        command, *options = arguments
        importlib.import_module(f"distributed.cli.dask_{command}").main.make_context("", options)
    elif program == "workbench":
        module = "benchmarks." + arguments[1] if arguments[0] == "bench" else "cli." + arguments[0]
        with mock.patch(f"workbench.{module}.run", return_value=0):
            assert main(list(arguments)) == 0
    else:
        assert (program, *arguments) == ("pytest", "-m", "gpu"), "test_package.py collects only it"


def _run_python(source, folder, namespace):
    """Each block is a file, since Triton reads a kernel's source and findings cite its lines."""
    folder.mkdir()
    script = folder / "example.py"
    script.write_text(source)
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, script, "exec"), namespace)
    return _without_folders(printed.getvalue())


def _edit(file, diff, namespace):
    """Apply each hunk of the diff, and import the file again."""
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert file.read_text().count(old) == 1, f"{file} does not hold this once:\n{old}"
        file.write_text(file.read_text().replace(old, new))
    module = vars(importlib.reload(importlib.import_module(file.stem)))
    namespace |= {name: module[name] for name in module if name in namespace and name[0] != "_"}


def _run_command(program, *arguments):
    if program == "workbench":
        with redirect_stdout(io.StringIO()) as printed:
            main(list(arguments))
        return _without_folders(printed.getvalue())
    assert program == "pytest", f"the manual's tests cannot run {program}"
    is_installed = importlib.metadata.entry_points(
        group="pytest11", module="workbench.pytest_plugin"
    )
    plugin = [] if is_installed else ["-p", "workbench.pytest_plugin"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugin, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "COLUMNS": "80"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    return _without_folders(done.stdout)


def _without_folders(text):
    return re.sub(rf"({re.escape(str(Path.cwd()))}/)?(block\d+/)?(?=\w+\.py)", "", text)
