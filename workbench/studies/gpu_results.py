"""Pack and read the results of `workbench bench gpu`, on any machine."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from workbench.charts import style
from workbench.experiment import Results, load
from workbench.experiment.storage.store import case_files
from workbench.studies.compiled_code import mark_row_widths
from workbench.studies.softmax_shapes import VOCABULARIES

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
    return table


def describe_targets(table: pd.DataFrame) -> str:
    counts = ", ".join(f"{n} {word}" for word, n in table["target"].value_counts().items())
    missed = table[table["target"] == "missed"]
    names = ", ".join(f"{d} at {n:,}" for d, n in zip(missed["dtype"], missed["cols"], strict=True))
    return f"Of the H100 targets at {len(table)} cases: {counts}." + f" Missed: {names}." * bool(
        names
    )


def describe_correctness(parts: Mapping[str, Results]) -> str:
    statuses = pd.concat([results.frame["status"] for results in parts.values()])
    counts = ", ".join(f"{count} {status}" for status, count in statuses.value_counts().items())
    absent = ", ".join(name for name in PARTS if name not in parts)
    return f"Of {len(statuses)} checked results: {counts}." + f" Not run: {absent}." * bool(absent)


def plot_widths(parts: Mapping[str, Results], dtype: str, ax: Axes | None = None) -> Axes:
    """Bandwidth against row width, under that of a copy."""
    ax, frame = style.axes(ax), parts["widths"].frame
    for variant, (colour, marker) in style.looks(frame["variant"]).items():
        rows = frame[(frame["variant"] == variant) & (frame["dtype"] == dtype)]
        ax.plot(rows["cols"], rows["gb_per_s"], color=colour, marker=marker, label=variant)
        ax.vlines(rows["cols"], rows["gb_per_s_low"], rows["gb_per_s_high"], color=colour)
    if pd.notna(copy := _copy_bandwidth(parts).get(dtype)):
        ax.axhline(copy, color=style.INK, linewidth=1)
        ax.annotate(
            f"copy {copy:,.0f} GB/s",
            (0.01, copy),
            xycoords=("axes fraction", "data"),
            va="bottom",
            fontsize=style.FONT_POINTS,
        )
    mark_row_widths(ax, frame.loc[~frame["cols"].isin(VOCABULARIES), "cols"])
    ax.set(ylabel="GB/s, one read and one write", ylim=(0, 1.05 * ax.get_ylim()[1]))
    ax.legend(frameon=False, loc="lower right", fontsize=style.FONT_POINTS)
    style.set_title(
        ax, f"Softmax in {dtype}", ", ".join(parts["widths"].machines["model"].unique())
    )
    return ax


def _aim(cols: int) -> float:
    return 0.0 if cols < 1024 else 0.9 if cols <= 32768 or cols in VOCABULARIES else 0.8


def _copy_bandwidth(parts: Mapping[str, Results]) -> "pd.Series[float]":
    """Of the faster way to copy."""
    if "copy" not in parts:
        return pd.Series(dtype=float)
    return parts["copy"].frame.groupby("dtype")["gb_per_s"].max()
