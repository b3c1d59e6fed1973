"""Choose what is shown of the results: a table of timed rows, and one of untimed rows."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from workbench.experiment import emulated
from workbench.experiment.analysis import tables
from workbench.experiment.records import Header, Row
from workbench.figures import clauses
from workbench.verdict import Status

_TIMINGS = ("seconds", "gb_per_s", "gflops", "roof_fraction", "roof", "timer")
_EMULATED = ("least_us", "bytes_read", "bytes_written", "occupancy", "registers", "spill_bytes")


class Section(NamedTuple):
    lines: list[str]
    table: pd.DataFrame
    failed: list[bool]


def sections(
    header: Header, rows: Sequence[Row], frame: pd.DataFrame, headline: list[str]
) -> list[Section]:
    """A row that failed stands with its variant's other rows. `frame` has all the columns."""
    untimed = {row.variant for row in rows if row.status is Status.UNTIMED}
    is_apart = [row.variant in untimed and row.status is not Status.OK for row in rows]
    if not any(row.status is Status.OK for row in rows):
        is_apart = [True] * len(rows)
    found: list[Section] = []
    for side in sorted(set(is_apart)) or [False]:
        places = [place for place, each in enumerate(is_apart) if each == side]
        section = _section(header, [rows[place] for place in places], frame.iloc[places])
        found.append(section._replace(lines=headline * (not found) + section.lines))
    return found


def without_shared_message(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """What several timed rows all say is said once, above the table."""
    is_timed = frame["status"] == Status.OK
    messages = frame["message"][is_timed]
    if len(messages) < 3 or messages.nunique() > 1 or not messages.iloc[0]:
        return frame, []
    kept = frame["message"].mask(is_timed, "")
    return frame.assign(message=kept), [f"Every timed row: {messages.iloc[0]}"]


def _section(header: Header, rows: list[Row], frame: pd.DataFrame) -> Section:
    own = [x for row in rows for x in row.counts if not (row.target and emulated.is_its_count(x))]
    machine = ["machine"] * (len(header.machines) > 1)
    names = [*header.keys, "variant", "status", "error", *_TIMINGS, "load_bits", *_EMULATED]
    frame = frame[[x for x in dict.fromkeys([*names, *own, *machine, "message"]) if x in frame]]
    lines = []
    if len(reasons := {row.message for row in rows if row.status is Status.UNTIMED}) == 1:
        lines = [f"Checked, and not timed: {reasons.pop()}"]
        messages = [
            clauses(flag.text for flag in row.flags) if row.status is Status.UNTIMED else message
            for row, message in zip(rows, frame["message"], strict=True)
        ]
        frame = frame.assign(message=messages)
    if "spill_bytes" in frame and not frame["spill_bytes"].any():
        frame = frame.drop(columns="spill_bytes")
    frame, shared = without_shared_message(frame)
    table, lines = tables.for_reading(frame, header.keys), lines + shared
    return Section(lines, table, [row.status.failed for row in rows])
