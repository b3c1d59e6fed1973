"""Turn a row into the columns of a Parquet file, and back."""

import dataclasses
import json
from typing import Any

import pyarrow as pa

from workbench.emulator.findings import Finding
from workbench.experiment.records import Row
from workbench.machine.fingerprint import known_fields
from workbench.verdict import Cause, Flag, FlagKind, Status, Verdict

SCHEMA = pa.schema(
    dict.fromkeys(("case", "variant", "status", "machine", "message", "cause"), pa.string())
    | dict.fromkeys(("cache", "unit", "code_hash", "target", "limited_by", "timer"), pa.string())
    | {"output_digest": pa.string()}
    | dict.fromkeys(("error", "abs_error", "compile_seconds", "host_seconds"), pa.float64())
    | dict.fromkeys(("bytes", "flops", "working_set_bytes"), pa.float64())
    | dict.fromkeys(("calls_per_sample", "load_bits", "spill_bytes"), pa.int64())
    | dict.fromkeys(("samples", "yardsticks", "pool_yardsticks"), pa.list_(pa.float64()))
    | dict.fromkeys(("flags", "flag_kinds", "findings"), pa.list_(pa.string()))
    | {"counts": pa.map_(pa.string(), pa.float64())}
    | {"error_map": pa.list_(pa.list_(pa.float32())), "error_shape": pa.list_(pa.int64())}
)
_FIELD_OF_COLUMN = {"yardsticks": "calibration", "pool_yardsticks": "pool_calibration"}

# The earliest stores have no column of kinds, so a flag's kind is read from its text.
_KIND_OF_OPENING = {
    "weak gate": FlagKind.WEAK_GATE,
    "overwrites inputs": FlagKind.OVERWRITES_INPUT,
    "returns ": FlagKind.OTHER_DTYPE,
    "broken expectation": FlagKind.BROKEN_EXPECTATION,
    "expectation unchecked": FlagKind.UNCHECKED_EXPECTATION,
    "not inspected": FlagKind.NOT_INSPECTED,
    "same code as": FlagKind.SAME_CODE,
    "other threads": FlagKind.OTHER_THREADS,
    "busy machine": FlagKind.BUSY_MACHINE,
    "launch-bound": FlagKind.LAUNCH_BOUND,
}


def to_columns(row: Row) -> dict[str, Any]:
    verdict = row.verdict
    return vars(row) | {
        **{column: getattr(row, name) for column, name in _FIELD_OF_COLUMN.items()},
        "status": verdict.status,
        "message": verdict.explanation,
        "cause": verdict.cause,
        "error": verdict.error,
        "abs_error": verdict.abs_error,
        "flags": [flag.text for flag in verdict.doubts],
        "flag_kinds": [flag.kind for flag in verdict.doubts],
        "findings": [json.dumps(dataclasses.asdict(finding)) for finding in verdict.findings],
    }


def from_columns(stored: dict[str, Any]) -> Row:
    fields = {_FIELD_OF_COLUMN.get(column, column): value for column, value in stored.items()}
    fields |= {"verdict": _verdict(stored), "counts": dict(stored["counts"])}
    return Row(**known_fields(Row, fields))


def _verdict(stored: dict[str, Any]) -> Verdict:
    """A kind or a cause that only a later release knows is read as `other`, or as no cause."""
    records = map(json.loads, stored.get("findings") or ())
    findings = tuple(Finding(**known_fields(Finding, record)) for record in records)
    kinds = {kind.value: kind for kind in FlagKind}
    texts = stored["flags"]
    pairs = zip(stored.get("flag_kinds") or map(_kind_of, texts), texts, strict=True)
    flags = [Flag(kinds.get(kind, FlagKind.OTHER), text) for kind, text in pairs]
    return Verdict(
        Status(stored["status"]),
        stored["message"],
        {cause.value: cause for cause in Cause}.get(stored.get("cause", "")),
        stored["error"],
        stored["abs_error"],
        findings,
        tuple(flag for flag in flags if not (findings and flag.kind is FlagKind.FINDING)),
    )


def _kind_of(text: str) -> str:
    return next((kind for start, kind in _KIND_OF_OPENING.items() if text.startswith(start)), "")
