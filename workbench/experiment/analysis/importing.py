"""Read timings that were made elsewhere into rows."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from workbench.arguments import as_amount
from workbench.experiment.cases import describe, encode, for_case, require_keys
from workbench.experiment.definition import PerCase
from workbench.experiment.records import RESERVED, STATUSES, Row
from workbench.machine import Machine


def case_keys(frame: pd.DataFrame) -> list[str]:
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"frame is of type {type(frame).__name__}; pass a pandas DataFrame.")
    if not frame.columns.is_unique or not all(isinstance(name, str) for name in frame):
        raise ValueError(f"frame has the columns {list(frame)}; give each a name of its own.")
    if missing := [name for name in ("variant", "seconds") if name not in frame]:
        raise ValueError(f"frame has no column {missing[0]!r}, only {list(frame)}; add it.")
    if frame.empty:
        raise ValueError("frame has no rows; give it a row for each timing.")
    if "machine" in frame and frame["machine"].nunique() > 1:
        raise ValueError("frame has rows of several machines; pass one machine's rows at a time.")
    return [str(name) for name in frame if name not in RESERVED]


def rows_of(
    frame: pd.DataFrame, machine: Machine, amounts: Mapping[str, PerCase], units: Mapping[str, str]
) -> list[Row]:
    keys = case_keys(frame)
    names = list(map(str, frame["variant"].unique()))
    if not isinstance(units, Mapping) or not all(name in names for name in units):
        raise ValueError(f"units = {units!r}; pass a dict whose keys are among {names}.")
    for name, setting in amounts.items():
        if callable(setting):
            require_keys(name, setting, dict.fromkeys(keys))
    rows: dict[tuple[str, str], Row] = {}
    for label, line in zip(frame.index, frame.to_dict("records"), strict=True):
        given: dict[Any, Any] = {k: v for k, v in line.items() if pd.isna(v) is not True}
        if "variant" not in given:
            raise ValueError(f"Row {label} of frame has no variant; name it, or drop the row.")
        case, variant = {key: given.get(key) for key in keys}, str(given["variant"])
        status = given.get("status", "ok" if "seconds" in given else "skipped")
        if status not in STATUSES:
            raise ValueError(f"Row {label} of frame has status {status!r}; use one of {STATUSES}.")
        row = rows.setdefault(
            (encode(case), variant),
            Row(encode(case), variant, status, machine.id, str(given.get("message", ""))),
        )
        if row.status != status:
            raise ValueError(
                f"{variant!r} at {describe(case)} is both {row.status} and {status}; "
                f"drop row {label} of frame, or mend it."
            )
        for name, setting in amounts.items():
            amount = given.get(name) if setting is None else for_case(setting, case)
            setattr(row, name, math.nan if amount is None else as_amount(name, amount))
        row.working_set_bytes, row.unit = row.bytes, units.get(variant, row.unit)
        row.error = float(given.get("error", math.nan))
        if status == "ok":
            seconds = as_amount(f"seconds, in row {label} of frame,", given.get("seconds"))
            if seconds == 0:
                raise ValueError(f"seconds, in row {label} of frame, is 0; every call takes time.")
            row.samples.append(seconds)
    return list(rows.values())
