"""Refuse to add new timings to old ones that were taken of other code, or on another machine.

Two checks complete each other. A digest of the code notices an edit that changes only the speed.
Running a stored case again notices an edit that changes an output, wherever that edit lies.
"""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.experiment import torch_settings
from workbench.experiment.cases import Case, describe, is_plain
from workbench.experiment.definition import Definition, Options
from workbench.experiment.records import Finished, Header, Row
from workbench.experiment.storage import sources, store
from workbench.experiment.storage.identity import Digester, outline
from workbench.machine import Machine

if TYPE_CHECKING:
    from workbench.experiment.measure import Task

_MAY_CHANGE = ("rounds", "budget", "timeout", "ceilings")
"""Timings stay comparable across these, so a change is worth a warning and no more."""


SCHEME = "the way that code is recorded"
_MODULE, _USED = "the module ", "what is used by "
_EARLIER_RELEASE = (
    "they are from an earlier release, whose record of the code cannot show that nothing has "
    "changed (wb.load still opens them)"
)
_origins: dict[tuple[str, str], str] = {}
"""This maps a part's digest after a run to its digest before, since a run is not an edit."""


def parts(
    definition: Definition, cases: Iterable[Case], options: Options, timeout: float | None
) -> dict[str, object]:
    """Return all that defines a run, under the names that a refusal gives."""
    parts: dict[str, object] = {
        "the inputs function": definition.inputs,
        "the reference": definition.reference,
        "the check": definition.check,
        **definition.amounts,
        "inspect": definition.inspect,
        "target": definition.target,
        "backward": definition.backward,
        "configs": definition.configs or "cover",
        "what the emulator waives": definition.waive,
        "recheck": options.recheck,
        "seed": options.seed,
        "cache": options.cache,
        "rounds": options.rounds and int(options.rounds),
        "budget": float(options.budget),
        "timeout": timeout and float(timeout),
        "ceilings": options.ceilings,
        **torch_settings.current(),
    }
    for name, variant in definition.variants.items():
        parts[_variant(name)] = (variant.function, variant.prepare)
        parts[f"the settings of {_variant(name)}"] = (variant.unit, variant.expect, variant.skip)
        parts[f"what {_variant(name)} waives"] = variant.waive
        parts[f"the precision of {_variant(name)}"] = variant.precision
        parts[f"what {_variant(name)} may overwrite"] = variant.overwrites
    for case in cases:
        parts |= {describe({key: v}): v for key, v in case.items() if not is_plain(v)}
    return parts


def outlines(parts: Mapping[str, object]) -> dict[str, str]:
    """Return the quick digests that every run keeps, so that `wb.compare` can name a change."""
    return {SCHEME: "3"} | {name: outline(part) for name, part in parts.items()}


@contextmanager
def recorded(parts: Mapping[str, object], header: Header) -> Iterator[None]:
    """Add to `header` the digests of all that the parts use, which only a store needs."""

    def walk(digester: Digester) -> dict[str, str]:
        found = outlines(parts) | {_USED + name: digester.digest(x) for name, x in parts.items()}
        return {name: _origins.get((name, mark), mark) for name, mark in found.items()}

    before = walk(digester := Digester())
    header.digests |= before | modules(digester.imported)
    try:
        yield
    finally:  # A run fills caches and buffers, and the same process must still be able to resume.
        for name, mark in walk(Digester()).items():
            if mark != before[name]:
                _origins[name, mark] = before[name]


def modules(also: Iterable[str] = ()) -> dict[str, str]:
    return {_MODULE + name: mark for name, mark in sources.users_modules(also).items()}


def _variant(name: str) -> str:
    return f"variant {name!r}"


def continued(
    folder: Path, header: Header, machines: Callable[[], Sequence[Machine]]
) -> store.Contents:
    """Return what `folder` holds of this run, and copy its machines and digests to `header`."""
    old = store.read(folder)
    if old.header is None and old.damaged:
        raise ValueError(
            f"store = '{folder}' holds files that cannot be read as results; "
            "name another folder, or pass overwrite=True to discard them."
        )
    if old.header is not None and old.cases:
        _require_same(folder, old.header, header, machines())
        header.machines = old.header.machines
        header.digests = old.header.digests | header.digests
    return old


def _require_same(folder: Path, old: Header, new: Header, available: Sequence[Machine]) -> None:
    """Raise unless `new` continues `old`, on one of the `available` machines."""
    changes = [f"{_variant(name)} is new" for name in new.variants if name not in old.variants]
    changes += [f"{_variant(name)} is gone" for name in old.variants if name not in new.variants]
    files = [part for part in old.digests if part.startswith(_MODULE)]
    present = dict.fromkeys(files, "") | modules(x.removeprefix(_MODULE) for x in files)
    marks = present | new.digests
    differing = (part for part, mark in marks.items() if old.digests.get(part, mark) != mark)
    edited = list(dict.fromkeys(part.removeprefix(_USED) for part in differing))
    if old.digests and old.digests.get(SCHEME) != new.digests[SCHEME]:
        changes, edited = [_EARLIER_RELEASE], []
    elif all(name in new.versions for name in new.variants):  # They stand for the files too.
        edited = [part for part in edited if part not in files]
    for name in (name for name in new.variants if name in old.variants):
        if old.versions.get(name) != new.versions.get(name):
            changes.append(f"the version of {_variant(name)} has changed")
        elif name in new.versions and _variant(name) in edited:
            edited.remove(_variant(name))
            warnings.warn(
                f"The code of {_variant(name)} has changed and its version has not, "
                "so its old timings are kept.",
                stacklevel=5,
            )
    changes += [f"{part} has changed" for part in edited if part not in _MAY_CHANGE]
    if not old.digests:
        changes.append("its timings were made elsewhere")
    elif not changes and not any(part.startswith(_USED) for part in old.digests):
        changes.append("they were saved from a run without store=, which does not record its code")
    changes += _machine_changes(list(old.machines.values()), available)
    if changes:
        raise _refusal(folder, changes)
    if edited:
        warnings.warn(
            f"The cases in '{folder}' ran with another {' and '.join(f'{e}=' for e in edited)}, "
            "and are kept as they are. To run them again, pass overwrite=True.",
            stacklevel=5,
        )


def require_same_outputs(
    folder: Path,
    header: Header,
    old: store.Contents,
    resumed: Sequence["Task"],
    check: Callable[["Task"], Finished],
) -> None:
    """Check one of the `resumed` tasks again, and raise unless what passed gives the same output.

    An output that differs from one call to the next, as with atomics, need only pass again. So
    does that of a variant with a version, or on a cluster's other kind of machine.
    """

    def passed(task: "Task") -> dict[str, Row]:
        return {row.variant: row for row in old.cases[task.key] if row.status.passed}

    if not (tasks := [task for task in resumed if passed(task)]):
        return
    # The last one is seldom a trivial case, and in a tuning it is a final.
    task = max(reversed(tasks), key=lambda task: len(passed(task)) / len(task.variants))
    before = passed(task)
    task = dataclasses.replace(task, variants={name: task.variants[name] for name in before})
    place, now = f"in {describe(task.case)}", check(task)
    if failed := [row for row in now.rows if not row.status.passed]:
        texts = [f"{_variant(x.variant)} passed {place}, and is now {x.outcome}" for x in failed]
        raise _refusal(folder, [text.rstrip(".") for text in texts])
    differing = {
        row.variant: row.output_digest
        for row in now.rows
        if row.output_digest != before[row.variant].output_digest
        and now.machines[row.machine].traits == header.machines[before[row.variant].machine].traits
        and row.variant not in header.versions
        and len(header.versions) < len(header.variants)
    }
    again = check(task).rows if differing else []
    if changed := [x.variant for x in again if differing.get(x.variant, "") == x.output_digest]:
        texts = [f"{_variant(name)} now gives another output {place}" for name in changed]
        raise _refusal(folder, texts)


def _refusal(folder: Path, changes: Sequence[str]) -> ValueError:
    return ValueError(
        f"store = '{folder}' holds results that this run does not continue: "
        f"{'; '.join(changes)}. Name another folder, or pass overwrite=True to discard them."
    )


def _machine_changes(stored: Sequence[Machine], available: Sequence[Machine]) -> list[str]:
    """Each kind of device that was used must still be there. A cluster may have others too."""
    changes = []
    for on_cpu in (True, False):
        olds, news = (
            [machine.traits for machine in machines if (machine.device == "cpu") == on_cpu]
            for machines in (stored, available)
        )
        if olds and not any(traits in olds for traits in news):
            old, new = olds[0], news[0] if news else {}
            differing = [key for key in old | new if old.get(key) != new.get(key)]
            facts = ", ".join(f"{key} {old.get(key)} is now {new.get(key)}" for key in differing)
            changes.append(f"the machine has changed ({facts if news else 'it has no GPU'})")
    return changes
