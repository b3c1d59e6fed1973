"""What can get worse between two runs without being slower or wrong."""

from workbench.experiment.records import FlagKind, Row

SETBACKS = {
    "codegen": "with worse compiled code",
    "skipped": "no longer run",
    "unfinished": "unfinished",
}
_PASSED = ("ok", "untimed")


def has_evidence(row: Row) -> bool:
    return row.code_hash is not None


def setbacks(old: Row | None, new: Row | None) -> dict[str, str]:
    """Of one row, by kind."""
    if old is None or old.status not in _PASSED:
        return {}
    if new is None or new.status == "skipped":
        return {"skipped": "no longer runs"}
    if new.status not in _PASSED:
        return {}
    notes = []
    if old.load_bits and new.load_bits and new.load_bits < old.load_bits:
        notes.append(f"loads went from {old.load_bits} to {new.load_bits} bits")
    if old.spill_bytes is not None and (new.spill_bytes or 0) > old.spill_bytes:
        notes.append(f"spills went from {old.spill_bytes} to {new.spill_bytes} bytes")
    if _breaks_an_expectation(new) and not _breaks_an_expectation(old):
        notes.append("its expect= no longer holds")
    if has_evidence(old) and not has_evidence(new):
        notes.append("its compiled code is no longer seen")
    return {"codegen": "; ".join(notes)} if notes else {}


def _breaks_an_expectation(row: Row) -> bool:
    return any(flag.kind == FlagKind.BROKEN_EXPECTATION for flag in row.flags)
