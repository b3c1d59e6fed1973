"""Keep what the compiler emitted with the results, and hold it against what was expected."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from workbench import codegen
from workbench.experiment.operands import Arguments
from workbench.experiment.records import Row
from workbench.verdict import FlagKind

_FIELDS = (
    *("load_bits", "store_bits", "vector_bits", "registers", "spill_bytes"),
    *("shared_bytes", "loads", "stores", "cross_lane_ops", "matrix_ops", "fma_ops"),
    *("bulk_copies", "fp4", "code_hash", "assembly"),
)


def require_expectation(expect: object) -> None:
    if not isinstance(expect, Mapping):
        raise TypeError(f"expect = {expect!r} is not a dict; pass one like {{'load_bits': 128}}.")
    if unknown := [field for field in expect if field not in _FIELDS]:
        raise ValueError(f"expect names {unknown[0]!r}, which is unknown; choose from {_FIELDS}.")


def require_target(inspect: object) -> None:
    if not isinstance(inspect, bool) and inspect not in codegen.TARGETS:
        raise ValueError(f"inspect = {inspect!r}; pass True, False or one of {codegen.TARGETS}.")


def target(named: str | None, device: str, emulated: bool) -> str:
    """Return the target to compile for: the device that ran, or the GPU that was emulated."""
    if device != "cpu":
        return codegen.device_target(torch.device(device))
    if not emulated:
        return "cpu"
    return named if named and named != "cpu" else "sm_90"


def record(
    row: Row,
    function: Callable[..., Any],
    arguments: Arguments,
    expect: Mapping[str, Any] | None,
    target: str,
) -> None:
    """Note the kernels' narrowest load width, a hash of them, and any broken expectation."""
    try:
        kernels = codegen.inspect(function, *arguments, target=target)
        row.load_bits = min((k.load_bits for k in kernels if k.load_bits), default=None)
        row.spill_bytes = max(kernel.spill_bytes or 0 for kernel in kernels)
        hashes = " ".join(kernel.code_hash for kernel in kernels)
        joint = hashlib.sha256(hashes.encode()).hexdigest()[:12]
        row.code_hash = hashes if len(kernels) == 1 else joint
        broken = [_broken(kernel, *item) for kernel in kernels for item in (expect or {}).items()]
        for text in filter(None, broken):
            row.flag(FlagKind.BROKEN_EXPECTATION, text)
    except Exception as error:  # The variant is right, whether or not its code can be read.
        if expect:
            row.flag(FlagKind.UNCHECKED_EXPECTATION, f"expectation unchecked: {str(error)[:200]}")
        elif not isinstance(error, codegen.NoLaunchError):
            row.flag(FlagKind.NOT_INSPECTED, f"not inspected: {str(error)[:200]}")


def _broken(kernel: object, field: str, wanted: Any) -> str | None:
    found = getattr(kernel, field)
    if wanted(found) if callable(wanted) else found == wanted:
        return None
    expected = getattr(wanted, "__name__", "<lambda>") if callable(wanted) else repr(wanted)
    expected = expected.replace("<lambda>", "something else")
    return f"broken expectation: {field} is {found!r:.60}, expected {expected}"


def flag_same_code(rows: Sequence[Row]) -> None:
    twins = defaultdict(list)
    for row in rows:
        twins[row.code_hash].append(row.variant)
    for row in rows:
        if row.code_hash and (others := [v for v in twins[row.code_hash] if v != row.variant]):
            row.flag(FlagKind.SAME_CODE, f"same code as {', '.join(map(repr, others))}")
