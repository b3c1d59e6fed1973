"""Flags as two stored columns, their texts and their kinds."""

from typing import Any

from workbench.experiment.records import Flag, FlagKind

# Stores without the column of kinds hold just these texts.
_OPENINGS = {
    "weak gate": FlagKind.WEAK_GATE,
    "overwrites inputs": FlagKind.OVERWRITES_INPUT,
    "returns ": FlagKind.OTHER_DTYPE,
    "broken expectation": FlagKind.BROKEN_EXPECTATION,
    "expectation unchecked": FlagKind.UNCHECKED_EXPECTATION,
    "not inspected": FlagKind.NOT_INSPECTED,
    "same code as": FlagKind.SAME_CODE,
    "other threads": FlagKind.OTHER_THREADS,
    "busy machine": FlagKind.BUSY_MACHINE,
    "launch-bound": FlagKind.LAUNCH_BOUND,
}


def to_columns(flags: list[Flag]) -> dict[str, Any]:
    return {"flags": [flag.text for flag in flags], "flag_kinds": [flag.kind for flag in flags]}


def from_columns(texts: list[str], kinds: list[str] | None) -> list[Flag]:
    known = {kind.value: kind for kind in FlagKind}
    pairs = zip(kinds or map(_kind_of, texts), texts, strict=True)
    return [Flag(known.get(kind, FlagKind.OTHER), text) for kind, text in pairs]


def _kind_of(text: str) -> str:
    return next((kind for start, kind in _OPENINGS.items() if text.startswith(start)), "")
