"""What a run leaves behind, in the form that workers send and stores keep."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from workbench.machine import Machine

FAILURES = ("wrong", "error", "crashed", "timeout")
STATUSES = ("ok", *FAILURES, "skipped", "untimed")

FRAME_COLUMNS = (
    *("variant", "status", "message", "error", "seconds", "gb_per_s", "gflops", "roof_fraction"),
    *("roof", "abs_error", "seconds_low", "seconds_high", "gb_per_s_low", "gb_per_s_high"),
    *("compile_seconds", "host_seconds", "bytes", "flops", "load_bits", "code_hash", "machine"),
)
RESERVED = frozenset(
    (*FRAME_COLUMNS, "speedup", "low", "high", "verdict", "note", "timed_round")
) | {f"{run}_{column}" for run in ("old", "new") for column in ("status", "seconds")}
"""The columns of our tables, which neither a case's key nor a count may be named."""


class FlagKind(StrEnum):
    """These values are stored, so they never change."""

    WEAK_GATE = "weak_gate"
    OVERWRITES_INPUT = "overwrites_input"
    OTHER_DTYPE = "other_dtype"
    BROKEN_EXPECTATION = "broken_expectation"
    UNCHECKED_EXPECTATION = "unchecked_expectation"
    NOT_INSPECTED = "not_inspected"
    SAME_CODE = "same_code"
    OTHER_THREADS = "other_threads"
    BUSY_MACHINE = "busy_machine"
    LAUNCH_BOUND = "launch_bound"
    ABOVE_ROOF = "above_roof"
    NO_ROOF = "no_roof"
    FINDING = "finding"
    LEFT_A_THREAD = "left_a_thread"
    RAN_EAGERLY = "ran_eagerly"
    RECOMPILES = "recompiles"
    BUSY_CEILINGS = "busy_ceilings"
    OTHER = "other"


class SetUp(StrEnum):
    """How a row's message starts when its case failed before any variant could run."""

    AMOUNTS = "flops, bytes, rtol or atol raised"
    INPUTS = "inputs raised"
    REFERENCE = "the reference, or copying the inputs for it, raised"
    WORKER = "in inputs or reference:"


class Flag(NamedTuple):
    """A reason to doubt a row that passed."""

    kind: FlagKind
    text: str

    @property
    def casts_doubt_on_speed(self) -> bool:
        return self.kind not in (FlagKind.NOT_INSPECTED, FlagKind.NO_ROOF, FlagKind.BUSY_CEILINGS)


@dataclass
class Row:
    """One variant in one case."""

    case: str
    variant: str
    status: str
    machine: str = ""
    message: str = ""
    flags: list[Flag] = field(default_factory=list)
    error: float = math.nan
    abs_error: float = math.nan
    samples: list[float] = field(default_factory=list)
    """Seconds a call, by round. A slow variant sits out the later rounds."""
    yardsticks: list[float] = field(default_factory=list)
    """On a CPU, the seconds that a fixed piece of work took beside each sample."""
    pool_yardsticks: list[float] = field(default_factory=list)
    """Likewise for work shared among torch's threads, where the variant runs on them."""
    calls_per_sample: int = 0
    cache: str = ""
    compile_seconds: float = math.nan
    host_seconds: float = math.nan
    bytes: float = math.nan
    flops: float = math.nan
    working_set_bytes: float = math.nan
    unit: str = "f32"
    counts: dict[str, float] = field(default_factory=dict)
    load_bits: int | None = None
    code_hash: str | None = None
    spill_bytes: int | None = None
    timer: str | None = None
    """On a GPU: "graph", "events" or "wall clock"."""
    error_map: list[list[float]] | None = None
    """For a wrong row: the worst error over its tolerance in each cell of `error_shape`."""
    error_shape: list[int] | None = None
    target: str | None = None
    """For an emulated row: the GPU that its counts are of, and what limits its occupancy."""
    limited_by: str | None = None

    def flag(self, kind: FlagKind, text: str) -> None:
        if (kind, text) not in self.flags:
            self.flags.append(Flag(kind, text))

    @property
    def outcome(self) -> str:
        """The status, and the first line of its reason."""
        return ": ".join(filter(None, (self.status, self.message))).partition("\n")[0]


@dataclass
class Finished:
    """The rows of one case, and the machines that they name."""

    rows: list[Row]
    machines: dict[str, Machine]
    ran_out_of_memory: bool = False


@dataclass
class Header:
    """What all the rows of a run share."""

    name: str
    keys: list[str]
    variants: list[str]
    margin: float
    paired: bool = True
    digests: dict[str, str] = field(default_factory=dict)
    """A digest for each part of the experiment, so that resuming can tell what has changed."""
    versions: dict[str, str] = field(default_factory=dict)
    machines: dict[str, Machine] = field(default_factory=dict)
