"""The seam for measuring: a case's inputs and reference, made once, for any number of variants.

    harness = Harness(definition, case, options)
    candidates = [harness.check(name, variant) for name, variant in variants.items()]
    harness.time(candidates, rounds=None, budget=5.0)
    harness.recheck(candidates)

Checks and timings may come in any order, so a search can time a few, drop some and check more.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from workbench.charts.error_map import pooled
from workbench.experiment import emulated, evidence, operands
from workbench.experiment.cases import Case, encode, for_case
from workbench.experiment.definition import Definition, Options, Variant, checked_amount
from workbench.experiment.errors import (
    MESSAGE_CHARACTERS,
    explain,
    is_out_of_memory,
    require_device,
)
from workbench.experiment.gate.admission import LEFT_A_THREAD, Admission
from workbench.experiment.gate.entrant import Attempt, Entrant
from workbench.experiment.gate.judgement import Judgement
from workbench.experiment.records import RESERVED, FlagKind, Row, SetUp
from workbench.experiment.seeding import seeded
from workbench.experiment.timing import dynamo, pools
from workbench.experiment.timing.compiling import if_numba_compiles
from workbench.experiment.timing.cuda import GRAPH, CudaTimer, agree_on_a_method, copies_to_rotate
from workbench.experiment.timing.rounds import (
    Guard,
    HostTimer,
    Race,
    Timer,
    cache_flusher,
    paired_rounds,
)

Heartbeat = Callable[[str | None], None]
"""Is called before each call of the user's code, with the variant's name, or None in set-up."""

_RECOMPILES = "Numba compiles anew in its timed calls; cache what makes the kernel, or use prepare="
_MAP_CELLS = 64
_MATRIX_UNITS = {
    "float8": "fp8",
    "int8": "int8",
    "bfloat16": "bf16",
    "float16": "f16",
    "tf32": "tf32",
}


class SetUpError(Exception):
    """The case's inputs, reference or amounts could not be made."""


@dataclass
class Candidate:
    """A variant in one case, and what its checked call has shown."""

    variant: Variant
    row: Row
    device: str | None = None
    """None until a call has returned."""
    entrant: Entrant | None = None
    """None unless the output was right."""
    first_call_seconds: float = math.nan
    written_bytes: int = 0
    works_in_place: bool = False
    output_dtypes: str | None = None
    ran_out_of_memory: bool = False

    @property
    def is_ok(self) -> bool:
        return self.row.status == "ok"

    def drop(self, status: str, message: str) -> None:
        self.row.status = status
        self.row.message = message.encode(errors="backslashreplace").decode()
        self.row.samples, self.row.yardsticks, self.row.pool_yardsticks = [], [], []
        self.entrant = self.entrant if status == "untimed" else None

    def refuse(self, judgement: Judgement) -> None:
        row = self.row
        row.error, row.abs_error = judgement.error, judgement.abs_error
        self.drop("wrong", judgement.message[:MESSAGE_CHARACTERS])
        if judgement.errors is not None and judgement.errors.numel():
            row.error_map = pooled(judgement.errors, _MAP_CELLS).tolist()
            row.error_shape = list(judgement.errors.shape)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """What the block raises becomes this row's status."""
        try:
            yield
        except (Exception, SystemExit) as error:
            require_device(error)
            self.drop("error", explain(error))
            self.ran_out_of_memory = is_out_of_memory(error)


@dataclass
class _Beat:
    """Apart from the harness, or the gate's hold on it would keep a case's operands alive."""

    heartbeat: Heartbeat
    variant: str | None = None

    def __call__(self) -> None:
        self.heartbeat(self.variant)


class Harness:
    def __init__(
        self,
        definition: Definition,
        case: Case,
        options: Options,
        heartbeat: Heartbeat = lambda name: None,
    ) -> None:
        self._definition, self._case, self._options = definition, case, options
        self._threads = options.threads or torch.get_num_threads()
        self._heartbeat = heartbeat
        self._beat = _Beat(heartbeat)
        self._blind_spots: dict[object, list[str]] = {}
        self._beat()
        stage = SetUp.AMOUNTS
        try:
            with pools.limited(self._threads):
                amounts = definition.amounts.items()
                self._amounts = {n: checked_amount(n, for_case(x, case)) for n, x in amounts}
                stage = SetUp.INPUTS
                inputs = self._inputs(options.seed)
                stage = SetUp.REFERENCE
                rtol, atol = self._amounts["rtol"], self._amounts["atol"]
                self._admission = Admission(definition, inputs, rtol, atol, self._beat)
        except (Exception, SystemExit) as error:
            require_device(error)
            raise SetUpError(f"{stage} {explain(error)}") from error

    def check(self, name: str, variant: Variant) -> Candidate:
        """Put a variant through the gate. It can be timed if its row is `ok`."""
        candidate = Candidate(variant, Row(encode(self._case), name, "ok"))
        entrant = self._admission.enter(variant)
        with pools.limited(self._threads), self._guard(candidate):
            attempt = self._admission.first_call(entrant)
            self._note_call(candidate, attempt)
            judgement = self._admission.judge(entrant, attempt)
            launches = attempt.observation.launches if judgement.ok else []
            if judgement.ok:
                candidate.row.error, candidate.row.abs_error = judgement.error, judgement.abs_error
                self._note_pass(candidate, entrant, attempt)
            else:
                candidate.refuse(judgement)
            emulated.record(candidate.row, attempt.findings, launches, self._case)
        return candidate

    def time(
        self,
        candidates: Sequence[Candidate],
        *,
        rounds: int | None,
        budget: float,
        race: Race | None = None,
    ) -> None:
        """Time those that are `ok` side by side, in place of any earlier samples."""
        self._count_work(candidates)
        self._admission.release_outputs()
        by_name, threads = {each.row.variant: each for each in candidates}, pools.Pools()

        def guard(name: str) -> AbstractContextManager[None]:
            return self._guard(by_name[name], as_its_own=True)

        compiled: list[str] = []

        @contextmanager
        def watch(name: str) -> Iterator[None]:
            with guard(name), if_numba_compiles(partial(compiled.append, name)):
                yield

        with pools.limited(self._threads):  # The first calls may have loaded or started a pool.
            timers = self._timers([each for each in candidates if each.is_ok], guard)
            margin = self._options.margin
            timed = paired_rounds(
                timers, threads, watch, rounds=rounds, budget=budget, margin=margin, race=race
            )
            for name, samples in timed.items():
                _note_timing(by_name[name], timers[name], samples, bool(threads.restless))
                if compiled.count(name) > 1:  # Once may be the end of its warm-up.
                    by_name[name].row.flag(FlagKind.RECOMPILES, _RECOMPILES)
                with guard(name):
                    _flag_eager_functions(by_name[name])

    def recheck(self, candidates: Sequence[Candidate], *, rewind: bool = False) -> None:
        """Judge those that have passed once more, on new values in the same buffers.

        `rewind` then goes back to the first values, for more checks, and keeps both references.
        """
        with pools.limited(self._threads):
            for candidate, entrant in _entrants(candidates):
                with self._guard(candidate):
                    if not (judgement := self._admission.judge_as_timed(entrant)).ok:
                        candidate.refuse(judgement)
            if not (passed := _entrants(candidates)):
                return
            self._beat.variant = None
            self._beat()
            other_inputs = partial(self._inputs, (self._options.seed + 1) % 2**32)
            with self._admission.on_other_inputs(other_inputs, rewind):
                for candidate, entrant in passed:
                    with self._guard(candidate):
                        self._judge_again(candidate, entrant)

    def _judge_again(self, candidate: Candidate, entrant: Entrant) -> None:
        attempt, judgement = self._admission.judge_again(entrant)
        emulated.record(candidate.row, attempt.findings, [], self._case)
        if not judgement.ok:
            candidate.refuse(judgement)
        elif attempt.left_a_thread:
            candidate.row.flag(FlagKind.LEFT_A_THREAD, LEFT_A_THREAD)

    def _inputs(self, seed: int) -> operands.Arguments:
        with seeded(seed), self._definition.running():
            return operands.as_arguments(for_case(self._definition.inputs, self._case))

    @contextmanager
    def _guard(self, candidate: Candidate, as_its_own: bool = False) -> Iterator[None]:
        """`as_its_own` is for a block that calls the variant itself, under its settings."""
        self._beat.variant = candidate.row.variant
        self._beat()
        pools.hold_torch_to(self._threads)
        entrant = candidate.entrant if as_its_own else None
        with candidate.guarded(), entrant.settings.applied() if entrant else nullcontext():
            yield

    def _note_call(self, candidate: Candidate, attempt: Attempt) -> None:
        if not attempt.device.startswith(("cpu", "cuda")):
            raise ValueError(f"there is no timer for {attempt.device}; use the CPU or CUDA.")
        counts = attempt.observation.counts
        if clashes := sorted(counts.keys() & (RESERVED | self._case.keys())):
            raise ValueError(f"the count {clashes[0]!r} is already a column; rename it.")
        candidate.row.counts = {key: float(amount) for key, amount in counts.items()}
        candidate.row.compile_seconds = candidate.first_call_seconds = attempt.seconds
        candidate.device = attempt.device
        candidate.written_bytes = operands.count_bytes(attempt.output)

    def _note_pass(self, candidate: Candidate, entrant: Entrant, attempt: Attempt) -> None:
        variant, row, admission = entrant.variant, candidate.row, self._admission
        candidate.entrant = entrant
        candidate.output_dtypes = _dtypes(attempt.output)
        if (
            key := (candidate.output_dtypes, variant.precision, admission.gate.probes)
        ) not in self._blind_spots:
            self._blind_spots[key] = admission.gate.blind_spots(attempt.output, variant.precision)
        if spots := self._blind_spots[key]:
            row.flag(FlagKind.WEAK_GATE, f"weak gate: {' and '.join(spots)} would pass too")
        row.unit = variant.unit or _unit(entrant, attempt.device)
        candidate.works_in_place = admission.works_in_place(entrant, attempt)
        for name in admission.overwritten(entrant):
            if not attempt.observation.untimed:
                text = f"overwrites {name}, and is timed on what it leaves there"
                row.flag(FlagKind.OVERWRITES_INPUT, text)
        admission.share_inputs(entrant)

        definition, untimed = self._definition, attempt.observation.untimed
        if definition.inspect or any(v.expect for v in (variant, *definition.variants.values())):
            named = definition.inspect if isinstance(definition.inspect, str) else definition.target
            target = evidence.target(named, attempt.device, bool(untimed))
            self._beat()
            with entrant.settings.applied():
                evidence.record(row, variant.function, entrant.arguments, variant.expect, target)
        if untimed:
            candidate.drop("untimed", untimed)

    def _count_work(self, candidates: Sequence[Candidate]) -> None:
        """Not at each check, since a later variant may show that an input is an output buffer."""
        read = self._admission.read_bytes()
        flops, stated = self._amounts["flops"], self._amounts["bytes"]
        for candidate in (each for each in candidates if each.device):
            row, written = candidate.row, candidate.written_bytes
            counted = sum(emulated.flops_by_unit(row).values()) if row.target else math.nan
            row.flops = counted if flops is None else flops
            row.bytes = float((read + written or math.nan) if stated is None else stated)
            footprint = read if candidate.works_in_place else read + written
            row.working_set_bytes = float(min(footprint, row.bytes) if read else row.bytes)

    def _timers(self, candidates: Sequence[Candidate], guard: Guard) -> dict[str, Timer]:
        timers: dict[str, Timer] = {}
        on_gpu: dict[str, CudaTimer] = {}
        flush = None
        for candidate in candidates:
            entrant, row = candidate.entrant, candidate.row
            assert entrant is not None
            if candidate.device != "cpu":
                with self._guard(candidate):
                    on_gpu[row.variant] = self._cuda_timer(candidate, entrant)
                continue
            row.cache = self._options.cache or "warm"
            if row.cache == "cold":
                flush, row.working_set_bytes = flush or cache_flusher(), math.inf
            function, beat = entrant.variant.function, partial(self._heartbeat, row.variant)
            timers[row.variant] = HostTimer(function, entrant.arguments, beat=beat, flush=flush)
        return timers | {name: on_gpu[name] for name in agree_on_a_method(on_gpu, guard)}

    def _cuda_timer(self, candidate: Candidate, entrant: Entrant) -> CudaTimer:
        row, device, gate = candidate.row, str(candidate.device), self._admission.gate
        copies, cold = 1, False
        if self._options.cache != "warm" and row.working_set_bytes > 0:
            # Only what is copied rotates: an output made by the call reuses one block.
            held = operands.count_bytes(entrant.arguments) or row.working_set_bytes
            copies, cold = copies_to_rotate(device, held)
        row.cache = "cold" if cold else "warm"
        row.working_set_bytes *= copies

        def fresh() -> operands.Arguments:
            return entrant.prepared(gate.rules.copy(gate.inputs))

        def is_right(output: object) -> bool:
            return gate.judge(output, entrant.variant.precision).ok

        argument_sets = [entrant.arguments, *(fresh() for _ in range(copies - 1))]
        return CudaTimer(entrant.variant.function, argument_sets, device, fresh, is_right)


def _entrants(candidates: Sequence[Candidate]) -> list[tuple[Candidate, Entrant]]:
    return [(each, each.entrant) for each in candidates if each.entrant]


def _flag_eager_functions(candidate: Candidate) -> None:
    entrant = candidate.entrant
    assert entrant is not None
    if names := dynamo.functions_left_eager(partial(entrant.variant.function, *entrant.arguments)):
        text = (
            f"torch.compile ran {', '.join(names)} eagerly, past its recompile_limit; call "
            "torch.compiler.reset() in prepare=, or raise the limit"
        )
        candidate.row.flag(FlagKind.RAN_EAGERLY, text)


def _note_timing(candidate: Candidate, timer: Timer, samples: list[float], restless: bool) -> None:
    row, seconds = candidate.row, statistics.median(samples)
    row.samples, row.calls_per_sample = samples, timer.calls
    row.compile_seconds = max(0.0, candidate.first_call_seconds - seconds)
    of_timing = (FlagKind.OTHER_THREADS, FlagKind.BUSY_MACHINE, FlagKind.LAUNCH_BOUND)
    row.flags = [flag for flag in row.flags if flag.kind not in of_timing]
    if restless:
        text = "other threads of this process kept running during the timing"
        row.flag(FlagKind.OTHER_THREADS, text)
    if isinstance(timer, HostTimer):
        row.yardsticks, row.pool_yardsticks = timer.yardsticks.core, timer.yardsticks.pool
        if timer.yardsticks.starved:
            row.flag(FlagKind.BUSY_MACHINE, "busy machine: its threads had to wait for cores")
    if isinstance(timer, CudaTimer):
        row.host_seconds, row.timer = timer.host_seconds, timer.method
        if timer.host_seconds > (1.0 if timer.method == GRAPH else 0.8) * seconds:
            row.flag(FlagKind.LAUNCH_BOUND, "launch-bound: the host needs as long as the device")


def _unit(entrant: Entrant, device: str) -> str:
    """The fastest arithmetic that it may use, which is the roof that it cannot pass."""
    dtypes, precision = _dtypes(entrant.copies).split(", "), entrant.variant.precision
    if device != "cpu":
        dtypes.append(str(precision).removeprefix("torch."))
        if entrant.settings.values.get("torch.backends.cuda.matmul.fp32_precision") == "tf32":
            dtypes += ["tf32"] * ("float32" in dtypes)
        for start, unit in _MATRIX_UNITS.items():
            if any(dtype.startswith(start) for dtype in dtypes):
                return unit
    return "f64" if "float64" in dtypes else "f32"


def _dtypes(value: object) -> str:
    names = (str(array.dtype).removeprefix("torch.") for array in operands.arrays(value))
    return ", ".join(dict.fromkeys(names)) or "no array"
