"""Find the regressions between two runs that are neither a slowdown nor a wrong result."""

from workbench.experiment.records import Row
from workbench.verdict import FlagKind

REGRESSIONS = {
    "codegen": "with worse compiled code",
    "skipped": "no longer run",
    "unfinished": "unfinished",
}


def was_inspected(row: Row) -> bool:
    return row.code_hash is not None


def other_regressions(old: Row | None, new: Row | None) -> dict[str, str]:
    """Describe how one row has got worse, under the names that `fail_on` takes."""
    if old is None or not old.status.passed:
        return {}
    if new is None or new.status == "skipped":
        return {"skipped": "no longer runs"}
    if not new.status.passed:
        return {}
    notes = []
    if old.load_bits and new.load_bits and new.load_bits < old.load_bits:
        notes.append(f"loads went from {old.load_bits} to {new.load_bits} bits")
    if old.spill_bytes is not None and (new.spill_bytes or 0) > old.spill_bytes:
        notes.append(f"spills went from {old.spill_bytes} to {new.spill_bytes} bytes")
    if _breaks_an_expectation(new) and not _breaks_an_expectation(old):
        notes.append("its expect= no longer holds")
    if was_inspected(old) and not was_inspected(new):
        notes.append("its compiled code is no longer seen")
    return {"codegen": "; ".join(notes)} if notes else {}


def _breaks_an_expectation(row: Row) -> bool:
    return any(flag.kind == FlagKind.BROKEN_EXPECTATION for flag in row.flags)
