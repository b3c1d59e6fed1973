"""Read timings that were made elsewhere into rows, and never merge or split a case unasked."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from workbench.arguments import as_amount
from workbench.experiment.cases import decode, describe, encode, for_case, require_keys
from workbench.experiment.definition import PerCase
from workbench.experiment.records import RESERVED, Row
from workbench.machine import Machine
from workbench.verdict import Status, Verdict

_READ = ("variant", "seconds", "status", "bytes", "flops")
_BY_SAMPLE = ("seconds", "timed_round", "status", "gb_per_s", "gflops")
_OF_OUR_FRAMES = {"status", "message", "seconds_low", "roof_fraction"}
_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?")

Line = dict[str, Any]
"""A row of the frame, without its blanks."""


def read(
    frame: pd.DataFrame, machine: Machine, amounts: Mapping[str, PerCase], units: Mapping[str, str]
) -> tuple[list[str], list[Row]]:
    """Return the keys of the cases, and the rows."""
    frame = _tidied(frame)
    lines = [(label, line) for label, line in _lines(frame) if line]
    if not lines:
        raise ValueError("frame has no rows; give it a row for each timing.")
    for label, line in lines:
        if "variant" not in line:
            raise ValueError(f"Row {label} of frame has no variant; name it, or drop the row.")
        for name in {"seconds", "bytes", "flops"} & line.keys():
            line[name] = _number(name, label, line[name])
    keys = _keys(list(frame.columns), lines)

    names = list(dict.fromkeys(str(line["variant"]) for _, line in lines))
    if not isinstance(units, Mapping) or not all(name in names for name in units):
        raise ValueError(f"units = {units!r}; pass a dict whose keys are among {names}.")
    for name, setting in amounts.items():
        if callable(setting):
            require_keys(name, setting, dict.fromkeys(keys))
    rows = []
    for (text, variant), group in _grouped(keys, lines).items():
        row, line = _row(text, variant, machine.id, group), group[0][1]
        for name, setting in amounts.items():
            case = {key: line.get(key) for key in keys}
            amount = line.get(name) if setting is None else for_case(setting, case)
            setattr(row, name, math.nan if amount is None else as_amount(name, amount))
        row.working_set_bytes, row.unit = row.bytes, units.get(variant, row.unit)
        rows.append(row)
    if len(names) > 1 and len({row.case for row in rows}) == len(rows):
        warnings.warn(
            f"No case has two variants, so there are no speedups. The cases' keys are {keys}; "
            "drop any of those columns that is not one.",
            stacklevel=3,
        )
    return keys, rows


def _tidied(frame: pd.DataFrame) -> pd.DataFrame:
    """Make columns of the index's keys, and drop what `to_csv` and spreadsheets add."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"frame is of type {type(frame).__name__}; pass a pandas DataFrame.")
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and pd.api.types.is_integer_dtype(values):
            if not _counts_rows(values.to_series()):
                warnings.warn("The index has no name, so it is no key; name it.", stacklevel=4)
            continue
        if name is None or name not in frame:
            frame = frame.assign(**{str(name or f"Unnamed: {level}.0"): values})
    if not all(isinstance(name, str) for name in frame):
        raise ValueError(f"frame has the columns {list(frame)}; give each a name of its own.")
    frame = frame.rename(columns=str.strip)
    frame = frame.rename(columns={x: x.lower() for x in frame.columns if x.lower() in _READ})
    if not frame.columns.is_unique:
        raise ValueError(f"frame has the columns {list(frame)}; give each a name of its own.")
    if missing := [name for name in ("variant", "seconds") if name not in frame]:
        raise ValueError(
            f"frame has no column {missing[0]!r}, only {list(frame)}; add it. If those came from "
            "a file, read_csv may need sep= or skiprows=."
        )
    if "machine" in frame and frame["machine"].nunique() > 1:
        raise ValueError("frame has rows of several machines; pass one machine's rows at a time.")
    for name in [x for x in frame.columns if _UNNAMED.fullmatch(x) or x == "index"]:
        cells = frame[name].dropna()
        if cells.empty or (pd.api.types.is_numeric_dtype(cells) and _counts_rows(cells)):
            frame = frame.drop(columns=name)
    return frame


def _counts_rows(values: "pd.Series[float]") -> bool:
    """Return True for row numbers, even of a frame that was filtered, sorted or concatenated."""
    starts_again = set(values) == set(range(values.nunique()))
    return bool((values % 1 == 0).all() and (values.is_unique or starts_again))


def _lines(frame: pd.DataFrame) -> list[tuple[object, Line]]:
    has_blanks = frame.isna().any()
    lines = []
    for label, record in zip(frame.index, frame.to_dict("records"), strict=True):
        line: Line = {}
        for name, cell in record.items():
            if isinstance(cell, np.ndarray) or hasattr(cell, "__torch_function__"):
                raise TypeError(f"{name}, in row {label} of frame, is an array; pass its shape.")
            value = cell.strip() if isinstance(cell, str) else cell
            if isinstance(value, float) and has_blanks[str(name)] and value.is_integer():
                value = int(value)  # A blank has made floats of its column.
            if pd.isna(value) is not True and value != "":
                line[str(name)] = value
        lines.append((label, line))
    return lines


def _number(name: str, label: object, value: Any) -> float:
    where = f"{name}, in row {label} of frame,"
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(
            f"{where} = {value!r} is not a number. Fix it, give read_csv decimal= or thousands=, "
            "or for a failure leave it blank and add a column status."
        ) from None
    return as_amount(where, number)


def _keys(columns: list[str], lines: list[tuple[object, Line]]) -> list[str]:
    if set(columns) >= _OF_OUR_FRAMES:  # What follows the variant there is no key.
        columns = [
            x for i, x in enumerate(columns) if i < columns.index("variant") or x in RESERVED
        ]
    keys = [name for name in columns if name not in RESERVED and not _UNNAMED.fullmatch(name)]
    for name in filter(("bytes", "flops").__contains__, columns):
        if _first_merge(keys, lines, name):  # Only the work tells these cases apart.
            keys.append(f"case_{name}")
            for _, line in lines:
                amount = line.get(name)
                line[keys[-1]] = int(amount) if amount and amount.is_integer() else amount
    for name in columns:
        if name not in (*keys, *_BY_SAMPLE) and (merge := _first_merge(keys, lines, name)):
            what = "a column or an index without a name" if _UNNAMED.fullmatch(name) else repr(name)
            raise ValueError(
                f"Rows {merge[0]} and {merge[1]} of frame differ in {what}, which cannot be a key "
                "of their case; rename it, or drop it if they are samples of one case."
            )
    for key in keys if "status" not in columns else ():
        if blank := [label for label, line in lines if key not in line]:
            warnings.warn(
                f"Row {blank[0]} of frame has no {key}, so its case has None there. If the cell "
                "was merged with the one above, use ffill().",
                stacklevel=4,
            )
    return keys


def _grouped(
    keys: list[str], lines: list[tuple[object, Line]]
) -> dict[tuple[str, str], list[tuple[object, Line]]]:
    groups: dict[tuple[str, str], list[tuple[object, Line]]] = {}
    for label, line in lines:
        case = encode({key: line.get(key) for key in keys})
        groups.setdefault((case, str(line["variant"])), []).append((label, line))
    return groups


def _first_merge(
    keys: list[str], lines: list[tuple[object, Line]], name: str
) -> tuple[object, object] | None:
    """Find two rows that would be samples of one case, but that differ in this column."""
    if len({str(line[name]) for _, line in lines if name in line}) < 2:
        return None
    for group in _grouped(keys, lines).values():
        filled = [(label, line[name]) for label, line in group if name in line]
        for label, value in filled[1:]:
            if value != filled[0][1]:
                return filled[0][0], label
    return None


def _row(case: str, variant: str, machine: str, group: list[tuple[object, Line]]) -> Row:
    label, first = group[0]
    is_blank = all("seconds" not in line for _, line in group)
    status = first.get("status", "skipped" if is_blank else "ok")
    blank = f"row {label} of the frame has no seconds" if "status" not in first and is_blank else ""
    if isinstance(error := first.get("error", math.nan), str):
        raise ValueError(f"error, in row {label} of frame, is {error!r}; rename that column.")
    samples, statuses = [], tuple(status.value for status in Status)
    for label, line in group:
        if (own := line.get("status", status)) not in statuses:
            raise ValueError(f"Row {label} of frame has status {own!r}; use one of {statuses}.")
        if own != status:
            raise ValueError(
                f"{variant!r} at {describe(decode(case))} is both {status} and {own}; "
                f"drop row {label} of frame, or fix it."
            )
        if status == "ok":
            if not line.get("seconds"):
                reason = "0; every call takes time" if "seconds" in line else "blank; drop the row"
                raise ValueError(f"seconds, in row {label} of frame, is {reason}.")
            samples.append(line["seconds"])
    verdict = Verdict(Status(status), str(first.get("message", blank)), error=float(error))
    return Row(case, variant, verdict, machine, samples)
