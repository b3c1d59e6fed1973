"""Turn rows into the tables that users see: rates, roofs and speedups."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from workbench.experiment.analysis import verdicts
from workbench.experiment.cases import decode
from workbench.experiment.records import FRAME_COLUMNS, Header, Row
from workbench.figures import clauses, times
from workbench.machine import Ceilings
from workbench.verdict import Flag, FlagKind

ABOVE_ROOF = 1.15
_SHOWN_WHEN_USED = ("host_seconds", "load_bits", "code_hash")


def keyed_frame(
    keys: Sequence[str],
    cases: Sequence[str],
    records: Iterable[dict[str, Any]],
    columns: Iterable[str],
) -> pd.DataFrame:
    """Return a frame with one row for each record, whose first columns are its case's keys."""
    decoded = {case: decode(case) for case in set(cases)}
    frame = pd.DataFrame(list(records), columns=list(columns))
    for position, key in enumerate(keys):
        values = [decoded[case].get(key) for case in cases]
        # pandas would turn [None, 128] into [NaN, 128.0].
        frame.insert(position, key, pd.Series(values, dtype=object if None in values else None))
    return frame


def results_frame(header: Header, rows: Sequence[Row]) -> pd.DataFrame:
    counts = list(dict.fromkeys(name for row in rows for name in row.counts))
    records = (_record(row, header.machines[row.machine].ceilings) for row in rows)
    frame = keyed_frame(header.keys, [row.case for row in rows], records, [*FRAME_COLUMNS, *counts])
    for name in ("timer", "target", "limited_by"):
        if name not in frame and any(getattr(row, name) for row in rows):
            frame[name] = [getattr(row, name) for row in rows]
    frame["load_bits"] = frame["load_bits"].astype(float)
    return frame.drop(columns=[name for name in _SHOWN_WHEN_USED if frame[name].isna().all()])


def _record(row: Row, ceilings: Ceilings | None) -> dict[str, Any]:
    seconds = verdicts.median_interval(row.samples)
    fraction, roof, flags = _against_roof(row, seconds.middle, ceilings)
    return {
        **{name: value for name, value in vars(row).items() if name in FRAME_COLUMNS},
        "status": row.status.value,
        "message": clauses((row.verdict.message, *(flag.text for flag in flags))),
        "error": row.verdict.error,
        "abs_error": row.verdict.abs_error,
        "seconds": seconds.middle,
        "seconds_low": seconds.low,
        "seconds_high": seconds.high,
        "gb_per_s": row.bytes / seconds.middle / 1e9,
        "gb_per_s_low": row.bytes / seconds.high / 1e9,
        "gb_per_s_high": row.bytes / seconds.low / 1e9,
        "gflops": row.flops / seconds.middle / 1e9,
        "roof_fraction": fraction,
        "roof": roof,
        "compile_seconds": row.compile_seconds if row.samples else math.nan,
        **row.counts,
    }


def _against_roof(
    row: Row, seconds: float, ceilings: Ceilings | None
) -> tuple[float, str, list[Flag]]:
    """Return the share of the limit that a row reached, the roof that sets it, and flags."""
    if ceilings is None or not row.samples:
        return math.nan, "", []
    if row.flops > 0 and row.unit not in ceilings.gflops:
        text = f"no ceiling for unit {row.unit!r}, only {list(ceilings.gflops)}"
        return math.nan, "", [Flag(FlagKind.NO_ROOF, text)]
    level = ceilings.level(row.working_set_bytes)
    floors = [(row.bytes / ceilings.gb_per_s[level], level)]
    floors += [(row.flops / ceilings.gflops[row.unit], row.unit)] if row.flops > 0 else []
    nanoseconds, roof = max((f for f in floors if f[0] > 0), default=(math.nan, ""))
    fraction = nanoseconds / 1e9 / seconds
    if ceilings.busy:
        text = "its ceilings were measured on a busy machine, and may be too low"
        return fraction, roof, [Flag(FlagKind.BUSY_CEILINGS, text)]
    if fraction > ABOVE_ROOF:
        text = f"{times(fraction)} above the {roof} roof: a count or a ceiling is off"
        return fraction, roof, [Flag(FlagKind.ABOVE_ROOF, text)]
    return fraction, roof, []


def speedup_frame(
    header: Header, cases: dict[str, list[Row]], baseline: str, margin: float
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the speedups, and a frame of the `flagged` and `failure` marks for a chart."""
    texts, records = [], []
    for text, rows in cases.items():
        base = next((row for row in rows if row.variant == baseline), None)
        for row in rows:
            if row is not base:
                texts.append(text)
                record = speedup_record(header, base, row, margin)
                failure = row.status.value if row.status.failed else ""
                if base and base.status.failed:
                    failure = failure or f"baseline {base.status}"
                records.append({"variant": row.variant, "failure": failure, **record})
    columns = ("variant", "speedup", "low", "high", "verdict", "note")
    frame = keyed_frame(header.keys, texts, records, columns)
    marks = [(bool(record.get("flags")), record["failure"]) for record in records]
    frame = frame.astype(dict.fromkeys(("speedup", "low", "high"), float))
    return frame, pd.DataFrame(marks, columns=["flagged", "failure"])


def speedup_record(header: Header, base: Row | None, row: Row, margin: float) -> dict[str, Any]:
    flags = flags_of(header, row)
    notes = _doubts(row, flags)
    if base is not None:
        theirs = [flag for flag in flags_of(header, base) if flag.kind != FlagKind.SAME_CODE]
        notes += [f"baseline: {doubt}" for doubt in _doubts(base, theirs) if doubt not in notes]
        flags += [Flag(flag.kind, f"{base.variant}: {flag.text}") for flag in theirs]
    if base is None or not base.samples or not row.samples:
        return {"verdict": "unresolved", "note": clauses(notes) or "baseline: missing"}
    ratio = verdicts.speedup(base.samples, row.samples, paired=header.paired)
    verdict = verdicts.verdict(ratio, margin)
    if verdict == "unresolved":
        rounds = min(len(base.samples), len(row.samples))
        notes.append(verdicts.what_would_settle(ratio, margin, rounds))
    bounds = {"speedup": ratio.middle, "low": ratio.low, "high": ratio.high}
    doubts = [flag for flag in flags if flag.casts_doubt_on_speed]
    return bounds | {"verdict": verdict, "note": clauses(notes), "flags": doubts}


def flags_of(header: Header, row: Row) -> list[Flag]:
    seconds = verdicts.median_interval(row.samples).middle
    *_, roof_flags = _against_roof(row, seconds, header.machines[row.machine].ceilings)
    return row.flags + roof_flags


def _doubts(row: Row, flags: list[Flag]) -> list[str]:
    return ([] if row.samples else [row.outcome]) + [flag.text for flag in flags]
