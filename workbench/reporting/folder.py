"""The folder that a report is written to, and which of its files are the report's own."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from workbench.arguments import UsageError
from workbench.reporting.notebook import numbered

MANIFEST = ".workbench-report.json"


@dataclass(frozen=True)
class Files:
    """Where one notebook's page, executed copy and stored results go."""

    page: Path
    executed: Path
    results: Path


class ReportFolder:
    """A manifest lists the files written for each page. Nothing else is replaced or deleted."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._root = path.resolve()
        self.index = self._root / "index.html"
        self._names = names
        try:
            self._owned = self._read_manifest()
            self._refuse_foreign_files()
            (self._root / "executed").mkdir(parents=True, exist_ok=True)
            self._record("index", [self.index])
            self.index.unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(
                f"cannot write a report to {path} ({error.strerror}); pass another --out."
            ) from error

    @contextmanager
    def replacing(self, name: str) -> Iterator[Files]:
        """Clear what an earlier run wrote for `name`, and take note of what this one writes."""
        self._delete(name)
        files = self._files(name)
        self._record(name, [files.page, files.executed])
        try:
            yield files
        finally:
            stored = [files.results, *files.results.rglob("*")] if files.results.exists() else []
            self._record(name, [files.page, files.executed, *stored])

    def write_index(self, page: str) -> None:
        self.index.write_text(page, encoding="utf-8")

    def earlier(self) -> list[Path]:
        """The pages of notebooks that an earlier report ran and this one does not."""
        others = [name for name in self._owned if name not in ("index", *self._names)]
        return [page for name in others if (page := self._files(name).page).is_file()]

    def _files(self, name: str) -> Files:
        # Results always go to a new folder, so that no run can resume from old timings.
        folders = (self._root / "results" / candidate for candidate in numbered(name))
        results = next(folder for folder in folders if not os.path.lexists(folder))
        executed = self._root / "executed" / f"{name}.ipynb"
        return Files(self._root / f"{name}.html", executed, results)

    def _refuse_foreign_files(self) -> None:
        owned = {self._root / path for paths in self._owned.values() for path in paths}
        targets = [self.index]
        for files in map(self._files, self._names):
            targets += [files.page, files.executed]
        for target in targets:
            if os.path.lexists(target) and target not in owned:
                raise UsageError(
                    f"{target} exists and is not from a report; move it, or pass another --out."
                )

    def _delete(self, name: str) -> None:
        """Delete files before their folders, and a folder only if that left it empty."""
        for relative in sorted(self._owned.get(name, []), reverse=True):
            path = self._root / relative
            if not path.parent.resolve().is_relative_to(self._root):
                continue
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)

    def _read_manifest(self) -> dict[str, list[str]]:
        if not (manifest := self._root / MANIFEST).exists():
            return {}
        try:
            listed = json.loads(manifest.read_text(encoding="utf-8"))["files"]
            return {name: [os.fspath(path) for path in paths] for name, paths in listed.items()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{manifest} is damaged; delete the old report, or pass another --out."
            ) from error

    def _record(self, name: str, paths: Sequence[Path]) -> None:
        self._owned[name] = [path.relative_to(self._root).as_posix() for path in paths]
        draft = self._root / f"{MANIFEST}.new"
        draft.write_text(json.dumps({"files": self._owned}, indent=1), encoding="utf-8")
        draft.replace(self._root / MANIFEST)
