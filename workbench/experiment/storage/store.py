"""Results on disk: `experiment.json` and `cases/*.parquet`. docs/results-format.md is the contract.

Every file is written whole or not at all. A Parquet file is named by a hash of its bytes, so that
damage shows, and repeats the header, so that it can be read without any other file.
"""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from workbench.experiment.records import Header, Row
from workbench.experiment.storage import columns
from workbench.machine import Machine
from workbench.machine.files import LEFTOVERS, write_atomically
from workbench.machine.fingerprint import known_fields

FORMAT, FORMAT_VERSION = "kernel-workbench results", 1
MANIFEST = "experiment.json"
CASES_A_PACK = 32
"""Single-case files are merged this many at a time: loading is quick, and damage loses little."""

Folder = str | os.PathLike[str]
_SAVING, _SAVED = ".saving", ".saved"
_CASE_FILE = re.compile(r"[0-9a-f]{16}\.parquet")


class _NewerFormatError(ValueError):
    pass


@dataclass
class Contents:
    header: Header | None = None
    order: list[str] = field(default_factory=list)
    """The cases that were planned, finished or not."""
    cases: dict[str, list[Row]] = field(default_factory=dict)
    singles: dict[Path, list[Row]] = field(default_factory=dict)
    damaged: dict[Path, str] = field(default_factory=dict)


def as_folder(argument: str, folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{argument} = {folder!r} is not a path; name a folder.")
    path = Path(folder).expanduser()
    if path.is_file():
        raise ValueError(f"{argument} = '{folder}' is a file; results are kept in a folder.")
    return path


def read(folder: Path) -> Contents:
    """Return all that can be read in `folder`, and warn of each damaged file."""
    while True:
        home = _home(folder)
        files = case_files(home)
        contents = _read_files(home, files)
        # Read again if a writer merged or replaced files while they were being read.
        has_grown = bool(contents.cases) and all(path.exists() for path in files)
        if home == _home(folder) and (files == case_files(home) or has_grown):
            break
    for path, reason in contents.damaged.items():
        warnings.warn(f"{path} is damaged ({reason}), and was left out.", stacklevel=3)
    order = dict.fromkeys([*contents.order, *contents.cases])
    contents.cases = {case: contents.cases[case] for case in order if case in contents.cases}
    return contents


def _home(folder: Path) -> Path:
    return folder / _SAVED if (folder / _SAVED).is_dir() else folder


def case_files(folder: Path) -> list[Path]:
    return sorted(p for p in folder.glob("cases/*.parquet") if _CASE_FILE.fullmatch(p.name))


def _read_files(folder: Path, files: Sequence[Path]) -> Contents:
    contents = Contents()
    for path in [folder / MANIFEST, *files]:
        try:
            if path.name == MANIFEST:
                manifest = json.loads(path.read_bytes())
                contents.header = _parse_header(manifest, path)
                contents.order = [json.dumps(case, sort_keys=True) for case in manifest["cases"]]
            else:
                _read_cases(path, contents)
        except _NewerFormatError as error:
            raise ValueError(*error.args) from None
        except FileNotFoundError:
            continue
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            contents.damaged[path] = str(error)[:200]
    return contents


def _read_cases(path: Path, contents: Contents) -> None:
    data = path.read_bytes()
    if _name_of(data) != path.name:
        raise ValueError("the bytes do not match the name")
    file = pq.ParquetFile(pa.BufferReader(data))
    header = _parse_header(json.loads(file.schema_arrow.metadata[b"workbench"]), path)
    table = file.read(
        [n for n in file.schema_arrow.names if n in columns.SCHEMA.names], use_threads=False
    )
    cases: dict[str, list[Row]] = {}
    for stored in table.to_pylist():
        row = columns.from_columns(stored)
        cases.setdefault(row.case, []).append(row)
    contents.header = contents.header or header
    contents.header.machines |= header.machines
    contents.header.digests = header.digests | contents.header.digests
    contents.header.keys += [key for key in header.keys if key not in contents.header.keys]
    contents.cases |= cases
    if len(cases) == 1:
        (contents.singles[path],) = cases.values()


def _parse_header(stored: dict[str, Any], path: Path) -> Header:
    if stored["format_version"] > FORMAT_VERSION:
        raise _NewerFormatError(
            f"{path} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade kernel-workbench to open it."
        )
    machines = {key: Machine.from_dict(machine) for key, machine in stored["machines"].items()}
    header = dataclasses.replace(Header(**known_fields(Header, stored)), machines=machines)
    kinds = {"name": str, "keys": list, "variants": list, "margin": int | float, "paired": bool}
    for name, kind in (kinds | {"digests": dict, "versions": dict}).items():
        if not isinstance(getattr(header, name), kind):
            raise TypeError(f"its {name!r} is {getattr(header, name)!r:.40}")
    if not all(isinstance(name, str) for name in (*header.keys, *header.variants)):
        raise TypeError("its keys and variants are not all text")
    return header


def _stored_header(header: Header) -> dict[str, Any]:
    return {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(header)}


def _name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:16]}.parquet"


def _write_manifest(folder: Path, header: Header, order: Iterable[str]) -> None:
    manifest = _stored_header(header) | {"cases": [json.loads(case) for case in order]}
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def _write_rows(cases_folder: Path, header: Header, rows: Sequence[Row]) -> Path:
    machines = {row.machine: header.machines[row.machine] for row in rows}
    own_header = _stored_header(dataclasses.replace(header, machines=machines))
    schema = columns.SCHEMA.with_metadata({"workbench": json.dumps(own_header)})
    sink = pa.BufferOutputStream()
    records = [columns.to_columns(row) for row in rows]
    pq.write_table(pa.Table.from_pylist(records, schema), sink)
    data = sink.getvalue().to_pybytes()
    cases_folder.mkdir(exist_ok=True)
    write_atomically(path := cases_folder / _name_of(data), data)
    return path


def is_occupied(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or bool(case_files(folder))


def _clear(folder: Path) -> None:
    for path in [*case_files(folder), folder / MANIFEST]:
        path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the folder's one writer. The system frees the lock when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RuntimeError(
            f"Another run is writing to '{folder}'; wait for it, or name another folder."
        ) from None
    try:
        for leftover in [*folder.glob(LEFTOVERS), *folder.glob(f"cases/{LEFTOVERS}")]:
            leftover.unlink()
        _finish_replacing(folder)
        yield
    finally:
        lock.release()


def save(
    folder: Path,
    header: Header,
    cases: dict[str, list[Row]],
    planned: Sequence[str],
    *,
    overwrite: bool,
) -> None:
    with locked(folder):
        if is_occupied(folder) and not overwrite:
            raise ValueError(
                f"'{folder}' already holds results; name another folder, or pass overwrite=True."
            )
        _replace(folder, header, list(cases.values()), dict.fromkeys([*planned, *cases]))


def _replace(folder: Path, header: Header, groups: list[list[Row]], order: Iterable[str]) -> None:
    """Build the new results aside. One rename then makes them the ones that readers see."""
    (staging := folder / _SAVING).mkdir()
    per_file = CASES_A_PACK if len(groups) > CASES_A_PACK else 1
    for start in range(0, len(groups), per_file):
        rows = [row for group in groups[start : start + per_file] for row in group]
        _write_rows(staging / "cases", header, rows)
    _write_manifest(staging, header, order)
    staging.replace(folder / _SAVED)
    _finish_replacing(folder)


def _finish_replacing(folder: Path) -> None:
    """Copy saved results into place, beside the user's own files. This is safe to interrupt."""
    shutil.rmtree(folder / _SAVING, ignore_errors=True)
    if (saved := folder / _SAVED).is_dir():
        _clear(folder)
        (folder / "cases").mkdir(exist_ok=True)
        for path in [*case_files(saved), saved / MANIFEST]:
            write_atomically(folder / path.relative_to(saved), path.read_bytes())
        shutil.rmtree(saved.replace(folder / _SAVING))


class Writer:
    """Adds finished cases to a locked folder."""

    def __init__(self, folder: Path, header: Header, order: Iterable[str], old: Contents) -> None:
        keys = dict.fromkeys([*header.keys, *(old.header.keys if old.header and old.cases else ())])
        # The copy shares `machines` with the caller, who adds to it.
        self._folder, self._header = folder, dataclasses.replace(header, keys=list(keys))
        self._order = list(dict.fromkeys([*order, *old.cases]))
        self._singles = dict(old.singles)
        self._machines_listed = len(header.machines)
        for path in old.damaged:
            path.replace(path.with_suffix(".damaged"))
        if old.cases or not is_occupied(folder):
            _write_manifest(folder, self._header, self._order)
        else:
            _replace(folder, self._header, [], self._order)

    def plan(self, cases: Iterable[str]) -> None:
        """Add cases to the plan. A search only learns what to measure next as it goes."""
        if len(order := list(dict.fromkeys([*self._order, *cases]))) > len(self._order):
            self._order = order
            _write_manifest(self._folder, self._header, self._order)

    def add(self, rows: list[Row]) -> None:
        cases_folder = self._folder / "cases"
        self._singles[_write_rows(cases_folder, self._header, rows)] = rows
        if len(self._header.machines) != self._machines_listed:
            _write_manifest(self._folder, self._header, self._order)
            self._machines_listed = len(self._header.machines)
        if len(self._singles) >= CASES_A_PACK:
            # A crash in between leaves each case twice, which reads the same as once.
            merged = [row for single in self._singles.values() for row in single]
            _write_rows(cases_folder, self._header, merged)
            for path in self._singles:
                path.unlink(missing_ok=True)
            self._singles.clear()
