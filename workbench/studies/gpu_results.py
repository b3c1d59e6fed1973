"""Pack and read the results of `workbench bench gpu`, on any machine."""

import math
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.charts import style
from workbench.charts.labels import add_legend, failure_entries
from workbench.experiment import Results, load
from workbench.experiment.analysis.tables import markdown_text
from workbench.experiment.records import FAILURES
from workbench.experiment.storage.store import case_files
from workbench.figures import times
from workbench.studies.answers import failed_variants, runs_at
from workbench.studies.compiled_code import mark_row_widths
from workbench.studies.softmax_shapes import VOCABULARIES

if TYPE_CHECKING:
    from pandas.io.formats.style import Styler

PARTS = ("correctness", "vectors", "copy", "widths", "few_rows", "backward", "gemm")
BASELINES = {
    "vectors": "scalar",
    "few_rows": "torch",
    "backward": "torch",
    "gemm": "decode + matmul",
}
_PEERS = ("torch", "torch.compile")


def load_parts(folder: str | os.PathLike[str]) -> dict[str, Results]:
    """The experiments that finished at least one case, from their folder or its packed file."""
    path = Path(folder).expanduser()
    with tempfile.TemporaryDirectory() as unpacked:
        if path.is_file():
            _extract(path, Path(unpacked))
            path = Path(unpacked)
        parts = {part.name: load(part) for part in _finished(path)}
    if not parts:
        raise FileNotFoundError(
            f"folder = '{folder}' holds no results; name one that `workbench bench gpu` wrote."
        )
    return parts


def pack(folder: Path, file: Path) -> None:
    """A zip file of the parts. It replaces `file` only once it is whole."""
    with tempfile.TemporaryDirectory(dir=file.parent) as aside:
        with zipfile.ZipFile(Path(aside, file.name), "w", zipfile.ZIP_DEFLATED) as packed:
            for member in sorted(each for part in _finished(folder) for each in part.rglob("*")):
                packed.write(member, member.relative_to(folder))
        Path(aside, file.name).replace(file)


def unpack(file: Path, folder: Path, discarded: Collection[str]) -> None:
    """Give `folder` the parts that only `file` has, so that packing again loses nothing."""
    with tempfile.TemporaryDirectory() as unpacked:
        _extract(file, Path(unpacked))
        parts = sorted(Path(unpacked).iterdir())
        for part in parts:
            if part.name not in PARTS:
                raise ValueError(f"{file} holds {part.name!r}, which is no part; name a new file.")
            here = _case_names(folder / part.name)
            if here and not _case_names(part) <= here and part.name not in discarded:
                raise ValueError(
                    f"{file} holds cases of {part.name!r} that {folder} lacks; name a new file, "
                    "or an empty folder."
                )
        for part in parts:
            if not _case_names(folder / part.name):
                shutil.copytree(part, folder / part.name, dirs_exist_ok=True)


def _extract(file: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(file) as packed:
            packed.extractall(folder)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} is no whole file of --pack: {error}.") from None


def _case_names(part: Path) -> set[str]:
    """Each is a hash of the file's bytes."""
    return {file.name for file in case_files(part)}


def _finished(folder: Path) -> list[Path]:
    return [folder / name for name in PARTS if _case_names(folder / name)]


def targets(parts: Mapping[str, Results]) -> pd.DataFrame:
    """Our softmax at each width, against the aims that it has for an H100.

    Those are 90% of a copy's bandwidth from 1K to 32K and at real vocabularies, 80% at other
    wide rows, and never slower than a peer.
    """
    frame = parts["widths"].frame
    table = frame.loc[frame["variant"] == "ours", ["dtype", "cols", "gb_per_s"]]
    table["of_copy"] = table["gb_per_s"] / table["dtype"].map(_copy_bandwidth(parts))
    table["aim"] = table["cols"].map(_aim)
    for peer in _PEERS:
        speedups = parts["widths"].speedup(peer).query("variant == 'ours'")
        names = {"speedup": f"over {peer}", "verdict": f"verdict on {peer}"}
        table = table.merge(speedups[["dtype", "cols", *names]].rename(columns=names), how="left")

    behind = (table[[f"verdict on {peer}" for peer in _PEERS]] == "slower").any(axis=1)
    measured = table[["of_copy", *(f"over {peer}" for peer in _PEERS)]].notna().all(axis=1)
    table["target"] = measured.map({True: "met", False: "not measured"})
    table.loc[behind | (table["of_copy"] < table["aim"]), "target"] = "missed"
    statuses = frame.loc[frame["variant"] == "ours", "status"].to_numpy()
    table["target"] = table["target"].mask(np.isin(statuses, FAILURES), statuses)
    return table


def describe_targets(table: pd.DataFrame) -> str:
    counts = ", ".join(f"{n} {word}" for word, n in table["target"].value_counts().items())
    missed = table[table["target"] == "missed"]
    names = ", ".join(f"{d} at {n:,}" for d, n in zip(missed["dtype"], missed["cols"], strict=True))
    tally = f"Of the {len(table)} targets for an H100: {counts}."
    return tally + f" Missed: {names}." * bool(names)


def describe_correctness(parts: Mapping[str, Results]) -> str:
    statuses = pd.concat([results.frame["status"] for results in parts.values()])
    counts = ", ".join(f"{count} {status}" for status, count in statuses.value_counts().items())
    absent = ", ".join(name for name in PARTS if name not in parts)
    return f"Of {len(statuses)} checked results: {counts}." + f" Not run: {absent}." * bool(absent)


def correctness_table(results: Results) -> pd.DataFrame:
    """A line for each input. A cell has a variant's status, and its error over the tolerance."""
    frame = results.frame
    names = [f"{x.rows} × {x.cols}, {x.dtype}, {x.values}" for x in frame.itertuples()]
    errors = frame["error"].map(lambda error: "" if pd.isna(error) else f",\xa0{error:.2f}")
    cells = frame.assign(case=names, cell=frame["status"] + errors)
    table = cells.pivot_table("cell", "case", "variant", aggfunc="first", sort=False)
    return table.rename_axis(index=None, columns=None)


def failed_rows(parts: Mapping[str, Results]) -> list[Results]:
    """Those of each part that has any, so that their messages can be shown."""
    found = [(x._header, [row for row in x._rows if row.status.failed]) for x in parts.values()]
    return [Results(header, rows) for header, rows in found if rows]


def show_targets(table: pd.DataFrame) -> "Styler":
    """`targets`, with the columns that decide each one."""
    over = [f"over {peer}" for peer in _PEERS]
    shown = table[["dtype", "cols", "of_copy", "aim", *over, "target"]].replace(
        {"aim": 0}, math.nan
    )
    formats: dict[Any, Any] = {"cols": "{:,}", "of copy": "{:.1%}", "aim": "{:.0%}"}
    formats |= dict.fromkeys(over, times)
    styled = shown.rename(columns={"of_copy": "of copy"}).style.hide()
    styled.map(lambda cell: "" if cell == "met" else "font-weight:bold", subset=["target"])
    return styled.format(formats, na_rep="", escape="html")


def answer(parts: Mapping[str, Results]) -> str:
    """Whether the kernels are right, what vectors gain, and how near a copy the softmax comes."""
    vectors = "Vector loads were not timed against scalar ones."
    if "vectors" in parts:
        speed = runs_at(parts["vectors"], "vector", "scalar", "the one with scalar loads")
        vectors = f"The softmax with 128-bit loads {speed}."
    return f"{_checks_finding(parts)} {vectors} {_widths_finding(parts)}"


def _checks_finding(parts: Mapping[str, Results]) -> str:
    card = markdown_text(" and ".join(_models(*parts.values())))
    statuses = [row.status for results in parts.values() for row in results._rows]
    passed, failed = sum(x.passed for x in statuses), sum(x.failed for x in statuses)
    outcome = f"**all {passed:,} results pass their check**"
    if failed:
        names = ", ".join(failed_variants(*parts.values()))
        outcome = f"**{failed:,} of {passed + failed:,} results failed their check**: {names}"
    gaps = [
        f"`{name}` ({parts[name]._unfinished:,} of its cases)" if name in parts else f"`{name}`"
        for name in PARTS
        if name not in parts or parts[name]._unfinished
    ]
    lacks = f"; the run is **unfinished**, and lacks {', '.join(gaps)}" * bool(gaps)
    return f"On the {card}, {outcome}{lacks}."


def _widths_finding(parts: Mapping[str, Results]) -> str:
    timed = targets(parts).dropna(subset="gb_per_s") if "widths" in parts else pd.DataFrame()
    if timed.empty:
        return "Our softmax was not timed against a copy or torch."
    shares = timed["of_copy"].dropna()
    reach = f"reaches **{_range(shares, '.0%')}** of" if len(shares) else "was not held to"
    whose = "" if len(shares) in (0, len(timed)) else f" (in {len(shares)} of {len(timed)} cases)"
    return (
        f"On rows of {_range(timed['cols'], ',')} elements, our softmax {reach} a copy's "
        f"bandwidth{whose}, and {runs_at(parts['widths'], 'ours', 'torch', '`torch.softmax`')}."
    )


def _range(values: "pd.Series[Any]", spec: str) -> str:
    return " to ".join(dict.fromkeys(format(x, spec) for x in (values.min(), values.max())))


def plot_widths(parts: Mapping[str, Results], dtype: str, ax: Axes | None = None) -> Axes:
    """Bandwidth against row width. Our least and greatest share of a copy's are labelled."""
    results = parts["widths"].where(dtype=dtype)
    ax, frame = style.axes(ax, (style.SIZE_INCHES[0], 3.8)), results.frame
    labels = results._labels(f"Softmax in {dtype} against a copy")
    entries = failure_entries(labels)
    for variant, (colour, marker) in style.looks(labels.variants).items():
        rows = frame[frame["variant"] == variant]
        (entries[variant],) = ax.plot(rows["cols"], rows["gb_per_s"], color=colour, marker=marker)
        ax.vlines(rows["cols"], rows["gb_per_s_low"], rows["gb_per_s_high"], color=colour)
    if pd.notna(copy := _copy_bandwidth(parts).get(dtype)):
        entries[f"a copy: {copy:,.0f} GB/s"] = ax.axhline(copy, color=style.INK, linewidth=1)
        ours = frame[frame["variant"] == "ours"].set_index("cols")["gb_per_s"].dropna()
        extremes = ours[ours.isin([ours.min(), ours.max()])].drop_duplicates().sort_values()
        for tier, (cols, rate) in enumerate(extremes.items(), 1):  # They may be neighbours.
            ax.annotate(
                f"{rate / copy:.0%}",
                (cols, rate),
                (cols, (1 + 0.07 * tier) * max(copy, ours.max())),
                ha="center",
                color=style.INK,
                fontsize=style.FONT_POINTS,
                arrowprops={"arrowstyle": "-", "color": style.MUTED, "lw": 0.5},
            )
    mark_row_widths(ax, frame.loc[~frame["cols"].isin(VOCABULARIES), "cols"])
    ax.set(ylabel="GB/s, one read and one write", ylim=(0, 1.18 * ax.get_ylim()[1]))
    add_legend(ax, entries)
    key = " Labels give our least and greatest share of the copy." * bool(pd.notna(copy))
    style.set_title(ax, labels.title, f"{labels.subtitle}.{key}")
    return ax


def _aim(cols: int) -> float:
    return 0.0 if cols < 1024 else 0.9 if cols <= 32768 or cols in VOCABULARIES else 0.8


def _copy_bandwidth(parts: Mapping[str, Results]) -> "pd.Series[float]":
    """Of the faster way to copy. One that was timed on another kind of card does not count."""
    if "copy" not in parts or len(_models(parts["copy"], parts["widths"])) > 1:
        return pd.Series(dtype=float)
    return parts["copy"].frame.groupby("dtype")["gb_per_s"].max()


def _models(*all_results: Results) -> list[str]:
    return list(dict.fromkeys(x for results in all_results for x in results.machines["model"]))
