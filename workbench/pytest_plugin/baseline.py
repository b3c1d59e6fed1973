"""The findings that a project knows of, and merges in spite of.

An entry names its line by its text and its function, so it still matches after lines have moved.
"""

import json
import linecache
import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from workbench.emulator import Finding
from workbench.machine.files import write_atomically

_VERSION = 1


class Entry(NamedTuple):
    file: str
    function: str
    source: str
    repeat: int
    """How many earlier lines of the function read the same."""
    kernel: str
    kind: str
    severity: str
    argument: str


class Baseline:
    """Without a path it lists nothing. While it is being updated, it accepts everything."""

    def __init__(self, path: Path | None, root: Path, is_updated: bool) -> None:
        self.path, self.is_updated, self._root = path, is_updated, root.resolve()
        self.witnesses: dict[Entry, str] = {}
        """For each entry, a target and a test that showed it."""
        if path and (path.exists() or not is_updated):
            self.witnesses = _read(path)
        elif path and not path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} for the baseline.")

    def accepts(self, entry: Entry) -> bool:
        return self.is_updated or entry in self.witnesses

    def entry(self, finding: Finding) -> Entry:
        lines = linecache.getlines(finding.file)[: finding.line] or [f"line {finding.line}"]
        *earlier, source = (" ".join(line.split()) for line in lines)
        function, repeat = "", 0
        for line in reversed([*earlier, source]):
            if match := re.match(r"def (\w+)", line):
                function = match[1]
                break
            repeat += line == source
        what = finding.kernel, finding.kind, finding.severity, finding.argument or ""
        return Entry(self._portable(finding.file), function, source, max(repeat - 1, 0), *what)

    def update(self, seen: Mapping[Entry, str], passed: Collection[str]) -> None:
        """An entry goes once its witness has passed without it, so a partial run loses none."""
        assert self.path
        kept = {entry: test for entry, test in self.witnesses.items() if test not in passed}
        self.witnesses = kept | dict(seen)
        entries = [
            entry._asdict() | {"seen_in": self.witnesses[entry]} for entry in sorted(self.witnesses)
        ]
        text = json.dumps({"version": _VERSION, "findings": entries}, indent=2)
        write_atomically(self.path, f"{text}\n".encode())

    def _portable(self, file: str) -> str:
        """A file's name on any machine, from its package on, whether that is installed or not.

        A generated file, such as Inductor's, has none.
        """
        path, cache = Path(file).resolve(), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        if cache and path.is_relative_to(Path(cache).resolve()):  # It may lie in the checkout.
            return ""
        installed = [Path(folder).resolve() for folder in sys.path if "-packages" in folder]
        imported = [Path(folder).resolve() for folder in sys.path]
        for folder in (*installed, self._root, *imported):
            if path.is_relative_to(folder):
                inside = (x for x in reversed(path.parents) if folder in x.parents)
                base = next((x.parent for x in inside if (x / "__init__.py").exists()), folder)
                return path.relative_to(base).as_posix()
        return ""


def _read(path: Path) -> dict[Entry, str]:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != _VERSION:
            raise ValueError(f"its version is {content['version']!r}, not {_VERSION}")
        return {
            Entry(*(entry[name] for name in Entry._fields)): str(entry["seen_in"])
            for entry in content["findings"]
        }
    except FileNotFoundError:
        raise ValueError(f"there is no {path}; --emulate-update-baseline writes it.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is no baseline: {reason}. Mend or delete it.") from None
