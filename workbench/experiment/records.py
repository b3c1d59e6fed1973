"""What a run leaves behind, in the form that workers send and stores keep."""

import math
from dataclasses import dataclass, field

from workbench.machine import Machine
from workbench.verdict import Flag, FlagKind, Status, Verdict

FAILURES = tuple(status.value for status in Status if status.failed)

FRAME_COLUMNS = (
    *("variant", "status", "message", "error", "seconds", "gb_per_s", "gflops", "roof_fraction"),
    *("roof", "abs_error", "seconds_low", "seconds_high", "gb_per_s_low", "gb_per_s_high"),
    *("compile_seconds", "host_seconds", "bytes", "flops", "load_bits", "code_hash", "machine"),
)
RESERVED = frozenset(
    (*FRAME_COLUMNS, "speedup", "low", "high", "verdict", "note", "timed_round")
) | {f"{run}_{column}" for run in ("old", "new") for column in ("status", "seconds")}
"""The columns of our tables, which neither a case's key nor a count may be named."""


@dataclass
class Row:
    """A row holds the verdict and the measurements of one variant in one case."""

    case: str
    variant: str
    verdict: Verdict = field(default_factory=Verdict)
    machine: str = ""
    samples: list[float] = field(default_factory=list)
    """The seconds per call in each round. A slow variant is left out of the later rounds."""
    calibration: list[float] = field(default_factory=list)
    """On a CPU, the seconds that a fixed piece of work took beside each sample."""
    pool_calibration: list[float] = field(default_factory=list)
    """The same for work that torch's threads share, if the variant runs on those threads."""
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
    output_digest: str | None = None
    """A digest of an output that passed, which a resumed run must give again."""
    spill_bytes: int | None = None
    timer: str | None = None
    """A GPU row is timed by "graph", "events" or "wall clock"."""
    error_map: list[list[float]] | None = None
    """A wrong output of `error_shape` is cut into cells, and this has each one's worst error."""
    error_shape: list[int] | None = None
    target: str | None = None
    """The GPU that an emulated row was counted for."""
    limited_by: str | None = None
    """The resource that limits an emulated row's occupancy."""

    @property
    def status(self) -> Status:
        return self.verdict.status

    @property
    def message(self) -> str:
        return self.verdict.explanation

    @property
    def flags(self) -> list[Flag]:
        return self.verdict.doubts

    def flag(self, kind: FlagKind, text: str) -> None:
        self.verdict = self.verdict.flagged(kind, text)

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
