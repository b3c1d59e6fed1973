"""The folder that a report is written to, and which of its files are the report's own."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.arguments import UsageError
from workbench.reporting.notebook import numbered
from workbench.reporting.summary import Tally

MANIFEST = ".workbench-report.json"
_DRAFT, _READY, _LOCK = ".workbench-draft", ".workbench-ready", ".workbench-lock"


@dataclass(frozen=True)
class Files:
    """Where one notebook's page, executed copy and stored results go."""

    page: Path
    executed: Path
    results: Path


class ReportFolder:
    """A new report is built aside, and the old one stands until `publish`.

    A manifest lists the files written for each page. Nothing else is replaced or deleted.
    """

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path, self._root, self._names = path, path.resolve(), names
        self.index, self._draft = self._root / "index.html", self._root / _DRAFT
        self._lock = FileLock(self._root / _LOCK, timeout=0)

    def __enter__(self) -> "ReportFolder":
        try:
            self._owned = _read_manifest(self._root) | _read_manifest(self._root / _READY)
            self._refuse_foreign_files()
            self._root.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._swap_in()
            shutil.rmtree(self._draft, ignore_errors=True)
            (self._draft / "executed").mkdir(parents=True)
        except Timeout:
            raise UsageError(f"another report is being written to {self._path}; wait.") from None
        except OSError as error:
            raise UsageError(
                f"cannot write a report to {self._path} ({error.strerror}); pass another --out."
            ) from error
        return self

    def __exit__(self, *_error: object) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)
        self._lock.release()

    def files(self, name: str) -> Files:
        """Return paths in the draft. Results go to a new folder, so no run resumes old ones."""
        owned = {self._root / path for path in self._owned.get(name, ())}
        folders = (self._root / "results" / candidate for candidate in numbered(name))
        free = (x for x in folders if not os.path.lexists(x) or owned >= {x, *x.rglob("*")})
        executed = self._draft / "executed" / f"{name}.ipynb"
        return Files(
            self._draft / f"{name}.html", executed, self._draft / "results" / next(free).name
        )

    def earlier(self) -> dict[Path, Tally | None]:
        """Return the pages that only an earlier report ran, and how each ended, if known."""
        others = [name for name in self._owned if name not in ("index", *self._names)]
        tallies = _read_tallies(self._root)
        pages = {self._root / f"{name}.html": tallies.get(name) for name in others}
        return {page: tally for page, tally in pages.items() if page.is_file()}

    def publish(self, index: str, tallies: Mapping[str, Tally]) -> None:
        (self._draft / self.index.name).write_text(index, encoding="utf-8")
        owned = self._owned | {"index": [self.index.name]}
        for name, files in ((name, self.files(name)) for name in self._names):
            stored = [files.results, *files.results.rglob("*")] if files.results.exists() else []
            paths = [files.page, files.executed, *stored]
            owned[name] = [path.relative_to(self._draft).as_posix() for path in paths]
        ended = {name: x._asdict() for name, x in (_read_tallies(self._root) | {**tallies}).items()}
        manifest = json.dumps({"files": owned, "tallies": ended}, indent=1)
        (self._draft / MANIFEST).write_text(manifest, encoding="utf-8")
        self._draft.replace(self._root / _READY)
        self._swap_in()

    def _swap_in(self) -> None:
        """Rename the new files into place, the index last. The next report can finish this."""
        ready = self._root / _READY
        if (ready / MANIFEST).exists():
            old, self._owned = _read_manifest(self._root), _read_manifest(ready)
            pages = sorted(ready.glob("*.html"), key=lambda page: page.name == self.index.name)
            for path in [*ready.glob("results/*"), *ready.glob("executed/*"), *pages]:
                target = self._root / path.relative_to(ready)
                target.parent.mkdir(exist_ok=True)
                if target.is_dir():
                    target.replace(ready / f"old {path.name}.results")
                path.replace(target)
            kept = {path for paths in self._owned.values() for path in paths}
            self._delete({path for paths in old.values() for path in paths} - kept)
            (ready / MANIFEST).replace(self._root / MANIFEST)
        shutil.rmtree(ready, ignore_errors=True)

    def _refuse_foreign_files(self) -> None:
        owned = {self._root / path for paths in self._owned.values() for path in paths}
        targets = [self.index]
        for name in self._names:
            targets += [self._root / f"{name}.html", self._root / "executed" / f"{name}.ipynb"]
        for target in targets:
            if os.path.lexists(target) and target not in owned:
                raise UsageError(
                    f"{target} exists and is not from a report; move it, or pass another --out."
                )

    def _delete(self, paths: set[str]) -> None:
        """Delete files before their folders, and a folder only if that left it empty."""
        for path in (self._root / relative for relative in sorted(paths, reverse=True)):
            if not path.parent.resolve().is_relative_to(self._root):
                continue
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):
                    path.rmdir()
            else:
                path.unlink(missing_ok=True)


def _read_tallies(folder: Path) -> dict[str, Tally]:
    """A manifest without readable tallies leaves it unknown how its pages ended."""
    try:
        listed = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))["tallies"]
        return {name: Tally(*(int(x[key]) for key in Tally._fields)) for name, x in listed.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    if not (manifest := folder / MANIFEST).exists():
        return {}
    try:
        listed = json.loads(manifest.read_text(encoding="utf-8"))["files"]
        return {name: [os.fspath(path) for path in paths] for name, paths in listed.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{manifest} is damaged; delete the old report, or pass another --out."
        ) from error
