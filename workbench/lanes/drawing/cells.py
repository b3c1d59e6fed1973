"""Fit a tile of any rank and size into a grid small enough to read."""

import math
from dataclasses import dataclass

import numpy as np

from workbench.lanes.drawing.subjects import OwnerMap
from workbench.lanes.shapes import PADDING, Indices

COLUMNS = 32


@dataclass(frozen=True)
class Cells:
    """`elements[row, column]` is the first element that a cell stands for, or -1."""

    elements: Indices
    row_labels: list[str]
    column_labels: list[str]
    note: str


def first_places(layout: OwnerMap) -> Indices:
    """For each element, the first place that holds it: thread × slots + slot."""
    return np.unique(layout.elements(), return_index=True)[1][-layout.size :]


def fit(shape: tuple[int, ...], looks: Indices, most_rows: int) -> Cells:
    """Choose cells for a tile in which each element has the look that `looks` numbers.

    Leading axes are stacked, and a single row is wrapped. If that is too large, neighbouring
    rows and columns that look alike are merged; if it still is, the first corner is shown.
    """
    width = shape[-1] if shape else 1
    matrix = looks.reshape(-1, width)
    if len(matrix) == 1:
        return _wrapped(matrix, most_rows)
    rows, columns = _starts(matrix, most_rows), _starts(matrix.T, COLUMNS)
    notes = []
    if (len(rows), len(columns)) != matrix.shape:
        notes.append("Neighbours in one lane share a cell.")
    if len(rows) > most_rows or len(columns) > COLUMNS:
        shown = np.append(rows, len(matrix))[: most_rows + 1][-1]
        shown_columns = np.append(columns, width)[: COLUMNS + 1][-1]
        notes.append(f"Only the first {shown} rows and {shown_columns} columns are shown.")
    rows, columns = rows[:most_rows], columns[:COLUMNS]
    labels = [",".join(map(str, np.unravel_index(row, shape[:-1]))) for row in rows]
    return Cells(rows[:, None] * width + columns, labels, list(map(str, columns)), " ".join(notes))


def _wrapped(row: Indices, most_rows: int) -> Cells:
    most = most_rows // 2 * COLUMNS
    starts = _starts(row.T, most)
    merged = len(starts) < row.size
    notes = ["Neighbours in one lane share a cell."] * merged
    if len(starts) > most:
        notes.append(f"Only the first {starts[most]:,} elements are shown.")
    starts = starts[:most]
    columns = min(len(starts), COLUMNS)
    elements = np.full((math.ceil(len(starts) / columns), columns), PADDING)
    elements.flat[: len(starts)] = starts
    labels = [str(start) for start in elements[:, 0]]
    return Cells(elements, labels, [str(start) for start in elements[0]], " ".join(notes))


def _starts(matrix: Indices, room: int) -> Indices:
    """Every row if there is room; otherwise those that differ from the row before."""
    if len(matrix) <= room:
        return np.arange(len(matrix))
    return np.flatnonzero(np.append(True, (matrix[1:] != matrix[:-1]).any(axis=1)))
