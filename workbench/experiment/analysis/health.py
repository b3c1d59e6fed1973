"""Say whether some rows can be trusted, for an assertion, a chart or the report."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from workbench.experiment.analysis import frames, tables
from workbench.experiment.records import Header, Row
from workbench.notebook_host import Remark, has_ledger, tell_report
from workbench.verdict import FlagKind

_REFUSED = {FlagKind.BROKEN_EXPECTATION, FlagKind.UNCHECKED_EXPECTATION, FlagKind.LEFT_A_THREAD}
_ABOUT_RIGHTNESS = {FlagKind.UNCHECKED, FlagKind.CHECK_REMARK, FlagKind.FINDING}


def doubts_of_rightness(rows: Sequence[Row]) -> list[str]:
    """Return, once each, the flags that leave it open whether a row that passed is right."""
    flags = ((row.variant, flag) for row in rows for flag in row.flags)
    return list(dict.fromkeys(f"{n}: {x.text}" for n, x in flags if x.kind in _ABOUT_RIGHTNESS))


def objections(
    header: Header, rows: Sequence[Row], frame: pd.DataFrame, unfinished: int, allow_weak_gate: bool
) -> str | None:
    """Say why these rows do not show that all is right, with a table. None means that they do."""
    refused = _REFUSED if allow_weak_gate else {*_REFUSED, FlagKind.WEAK_GATE}
    bad = [row.status.failed or any(x.kind in refused for x in row.flags) for row in rows]
    reasons = [f"{sum(bad):,} of {len(bad):,} rows did not pass"] if any(bad) else []
    if unfinished:
        reasons.append(f"{unfinished:,} of its cases did not finish")
    elif all(row.status == "skipped" for row in rows):
        reasons, bad = ["nothing ran"], [True] * len(bad)
    if not reasons:
        return None
    table = frame.loc[bad, [*header.keys, "variant", "status", "error", "message"]]
    heading = f"{header.name}: {', and '.join(reasons)}."
    return tables.as_text(tables.for_reading(table, header.keys), [heading])


def failures(rows: Sequence[Row]) -> dict[str, str]:
    """Sum up the failures of each variant that has any."""
    counts = Counter((row.variant, row.status) for row in rows if row.status.failed)
    cases = len({row.case for row in rows})
    words: dict[str, list[str]] = {}
    for (variant, status), count in counts.items():
        words.setdefault(variant, []).append(f"{status} in {count:,} of {cases:,}")
    return {variant: ", ".join(each) for variant, each in words.items()}


def tell(header: Header, rows: Sequence[Row], unfinished: int) -> None:
    if not has_ledger():
        return
    flags = {
        (row.variant, flag.kind): flag.text
        for row in rows
        for flag in frames.flags_of(header, row)
        if flag.kind not in (FlagKind.NOT_INSPECTED, FlagKind.NO_ROOF)
    }
    failed = [Remark(name, text) for name, text in failures(rows).items()]
    doubts = [Remark(name, text, kind) for (name, kind), text in flags.items()]
    checks = sum(row.status != "skipped" for row in rows)
    tell_report(
        header.name,
        checks=checks,
        failures=failed + [Remark("the run", "unfinished")] * bool(unfinished),
        doubts=doubts + [Remark("the run", "nothing ran")] * (not (checks or unfinished)),
    )


def tell_unresolved(header: Header, variant: str, baseline: str, count: int, cases: int) -> None:
    if count and header.digests:  # Imported timings have no digests, and may be single samples.
        text = f"unresolved against {baseline} in {count:,} of {cases:,}"
        tell_report(header.name, doubts=[Remark(variant, text)])
