"""Refuse to add new timings to old ones that were taken of other code, or on another machine."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from workbench.experiment import torch_settings
from workbench.experiment.cases import Case, describe, is_plain
from workbench.experiment.definition import Definition, Options
from workbench.experiment.records import Header
from workbench.experiment.storage import sources, store
from workbench.experiment.storage.identity import Digester
from workbench.machine import Machine

_MAY_CHANGE = ("rounds", "budget", "timeout", "ceilings")
"""Timings stay comparable across these, so a change is worth a warning and no more."""


SCHEME = "the way that code is recorded"
_MODULE = "the module "
_EARLIER_RELEASE = (
    "they are from an earlier release, whose record of the code cannot show that nothing has "
    "changed (wb.load still opens them)"
)
_origins: dict[tuple[str, str], str] = {}
"""This maps a part's digest after a run to its digest before, since a run is not an edit."""


def digests(
    definition: Definition, cases: Iterable[Case], options: Options, timeout: float | None
) -> dict[str, str]:
    parts: dict[str, object] = {
        "the inputs function": definition.inputs,
        "the reference": definition.reference,
        "the check": definition.check,
        **definition.amounts,
        "inspect": definition.inspect,
        "target": definition.target,
        "backward": definition.backward,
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
    for case in cases:
        parts |= {describe({key: v}): v for key, v in case.items() if not is_plain(v)}
    digester = Digester()
    found = {name: digester.digest(part) for name, part in parts.items()}
    found = {name: _origins.get((name, mark), mark) for name, mark in found.items()}
    return {SCHEME: "2", **found, **modules(digester.imported)}


def modules(also: Iterable[str] = ()) -> dict[str, str]:
    return {_MODULE + name: mark for name, mark in sources.users_modules(also).items()}


def note_run(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    """A run fills caches and buffers, and the same process must still be able to resume it."""
    for name, mark in after.items():
        if before.get(name, mark) != mark and not name.startswith(_MODULE):
            _origins[name, mark] = before[name]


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
    edited = [part for part, mark in marks.items() if old.digests.get(part, mark) != mark]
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
    changes += _machine_changes(list(old.machines.values()), available)
    if changes:
        raise ValueError(
            f"store = '{folder}' holds results that this run does not continue: "
            f"{'; '.join(changes)}. Name another folder, or pass overwrite=True to discard them."
        )
    if edited:
        warnings.warn(
            f"The cases in '{folder}' ran with another {' and '.join(f'{e}=' for e in edited)}, "
            "and are kept as they are. To run them again, pass overwrite=True.",
            stacklevel=5,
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
