"""Check and time any number of variants on one case, whose inputs and reference are made once.

    harness = Harness(definition, case, options)
    candidates = [harness.check(name, variant) for name, variant in variants.items()]
    harness.time(candidates, rounds=None, budget=5.0)
    harness.recheck(candidates)

Checks and timings may come in any order, so a search can time a few, drop some and check more.
"""

import hashlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from workbench.charts.error_map import pooled
from workbench.experiment import codegen_checks, emulated, operands
from workbench.experiment.cases import Case, encode, for_case, stable_text
from workbench.experiment.definition import Definition, Options, Variant, checked_amount
from workbench.experiment.errors import (
    MESSAGE_CHARACTERS,
    explain,
    is_out_of_memory,
    require_device,
    verdict_on,
)
from workbench.experiment.gate.arithmetic import Arithmetic
from workbench.experiment.gate.checker import CaseChecker
from workbench.experiment.gate.variant_state import Attempt, VariantState
from workbench.experiment.records import RESERVED, Row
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
from workbench.verdict import Cause, FlagKind, Status, Verdict

Heartbeat = Callable[[str | None], None]
"""This is called before each call of the user's code, with the variant's name or None."""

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
    """This is None until a call has returned."""
    state: VariantState | None = None
    """This is None unless the output was right."""
    first_call_seconds: float = math.nan
    written_bytes: int = 0
    works_in_place: bool = False
    overwritten: Sequence[str] = ()
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    output_dtypes: str | None = None
    ran_out_of_memory: bool = False
    raises: bool = False
    """If True, an exception reaches the caller and does not become a verdict."""

    @property
    def is_ok(self) -> bool:
        return self.row.status is Status.OK

    def record(self, later: Verdict) -> None:
        """Add a verdict to the row. One that is not `ok` discards the row's timings."""
        row, errors = self.row, later.errors
        reason = later.reason[:MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
        row.verdict = row.verdict.then(replace(later, reason=reason, errors=None))
        if not later.ok:
            row.samples, row.calibration, row.pool_calibration = [], [], []
            self.state = None
        if not later.ok and errors is not None and errors.numel():
            row.error_map = pooled(errors, _MAP_CELLS).tolist()
            row.error_shape = list(errors.shape)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn an exception in the block into this row's verdict."""
        try:
            yield
        except (Exception, SystemExit) as error:
            require_device(error)
            if self.raises:
                raise
            self.record(verdict_on(error))
            self.ran_out_of_memory = is_out_of_memory(error)


@dataclass
class _Beat:
    """The gate holds this and not the harness, since a cycle would keep the operands alive."""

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
        self._beat()
        stage = "flops, bytes, rtol or atol"
        try:
            with pools.limited(self._threads):
                amounts = definition.amounts.items()
                self._amounts = {n: checked_amount(n, for_case(x, case)) for n, x in amounts}
                stage = "inputs"
                inputs = self._inputs(options.seed)
                stage = "the reference, or copying the inputs for it,"
                rtol, atol = self._amounts["rtol"], self._amounts["atol"]
                self._checker = CaseChecker(definition, inputs, rtol, atol, self._beat)
        except (Exception, SystemExit) as error:
            require_device(error)
            raise SetUpError(f"{stage} raised {explain(error)}") from error

    def check(self, name: str, variant: Variant) -> Candidate:
        """Put a variant through the gate, and note its counts. It can be timed if it is `ok`."""
        candidate = Candidate(variant, Row(encode(self._case), name))
        with pools.limited(self._threads), self._guard(candidate):
            attempt = self.judge(candidate)
            self._note_call(candidate, attempt)
            if candidate.state is not None:
                self._note_pass(candidate, candidate.state, attempt)
        return candidate

    def judge(self, candidate: Candidate) -> Attempt:
        """Make a variant's first call, and put the verdict on its row."""
        checker = self._checker
        state, attempt, verdict = checker.first_call(candidate.variant)
        if not verdict.ok:
            candidate.record(verdict)
            return attempt
        candidate.row.verdict, candidate.state = replace(verdict, errors=None), state
        candidate.output_dtypes, candidate.arithmetic = _dtypes(attempt.output), attempt.arithmetic
        candidate.works_in_place = checker.works_in_place(state, attempt)
        candidate.overwritten = checker.overwritten(state)
        checker.share_inputs(state)
        return attempt

    def time(
        self,
        candidates: Sequence[Candidate],
        *,
        rounds: int | None,
        budget: float,
        race: Race | None = None,
    ) -> None:
        """Time the candidates that are `ok` side by side. Earlier samples are replaced."""
        self._count_work(candidates)
        self._checker.release_outputs()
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

    def recheck(self, candidates: Sequence[Candidate]) -> None:
        """Judge those that have passed once more, on new values in the same buffers."""
        with pools.limited(self._threads):
            for candidate, state in _states(candidates):
                with self._guard(candidate):
                    candidate.record(self._checker.call_again(state))
            if not (passed := _states(candidates)):
                return
            self._beat.variant = None
            self._beat()
            self._checker.choose_new_values(partial(self._inputs, (self._options.seed + 1) % 2**32))
            for candidate, state in passed:
                with self._guard(candidate):
                    candidate.record(self._checker.recheck(state))

    def _inputs(self, seed: int) -> operands.Arguments:
        with seeded(seed), self._definition.running():
            inputs = operands.as_arguments(for_case(self._definition.inputs, self._case))
            stays = self._definition.target is None or self._definition.keeps_cpu_inputs
            return inputs if stays else emulated.on_the_gpu(inputs)

    @contextmanager
    def _guard(self, candidate: Candidate, as_its_own: bool = False) -> Iterator[None]:
        """Catch what the block raises. With `as_its_own`, apply the variant's torch settings."""
        self._beat.variant = candidate.row.variant
        self._beat()
        pools.hold_torch_to(self._threads)
        state = candidate.state if as_its_own else None
        with candidate.guarded(), state.settings.applied() if state else nullcontext():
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

    def _note_pass(self, candidate: Candidate, state: VariantState, attempt: Attempt) -> None:
        variant, row = state.variant, candidate.row
        row.output_digest = _digest(state.answer)
        row.unit = variant.unit or _unit(state, attempt.device)
        definition, untimed = self._definition, attempt.observation.untimed
        if definition.inspect or any(v.expect for v in (variant, *definition.variants.values())):
            named = definition.inspect if isinstance(definition.inspect, str) else definition.target
            target = codegen_checks.target(named, attempt.device, bool(untimed))
            self._beat()
            with state.settings.applied():
                codegen_checks.record(
                    row, variant.function, state.arguments, variant.expect, target
                )
        if untimed:
            cause = Cause.EMULATED if definition.target or attempt.observation.launches else None
            reason = untimed + emulated.coverage(attempt.observation.launches)
            row.verdict = replace(row.verdict, status=Status.UNTIMED, reason=reason, cause=cause)
        for name in () if untimed else candidate.overwritten:
            text = f"overwrites {name}, and is timed on what it leaves there"
            row.flag(FlagKind.OVERWRITES_INPUT, text)
        emulated.record(row, attempt.observation.launches, self._case)

    def _count_work(self, candidates: Sequence[Candidate]) -> None:
        """This waits for all the checks, since any may show that an input is an output buffer."""
        read = self._checker.read_bytes()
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
            state, row = candidate.state, candidate.row
            assert state is not None
            if candidate.device != "cpu":
                with self._guard(candidate):
                    on_gpu[row.variant] = self._cuda_timer(candidate, state)
                continue
            row.cache = self._options.cache or "warm"
            if row.cache == "cold":
                flush, row.working_set_bytes = flush or cache_flusher(), math.inf
            function, beat = state.variant.function, partial(self._heartbeat, row.variant)
            timers[row.variant] = HostTimer(function, state.arguments, beat=beat, flush=flush)
        return timers | {name: on_gpu[name] for name in agree_on_a_method(on_gpu, guard)}

    def _cuda_timer(self, candidate: Candidate, state: VariantState) -> CudaTimer:
        row, device, gate = candidate.row, str(candidate.device), self._checker.gate
        copies, cold = 1, False
        if self._options.cache != "warm" and row.working_set_bytes > 0:
            # The timer rotates the outputs along with these copies.
            held = operands.count_bytes(state.arguments) or row.working_set_bytes
            copies, cold = copies_to_rotate(device, held)
        row.cache = "cold" if cold else "warm"
        row.working_set_bytes *= copies

        def fresh() -> operands.Arguments:
            return state.prepared(gate.rules.copy(gate.inputs))

        def is_right(output: object) -> bool:
            # A call that returns nothing cannot show that a replay has done its work.
            return output is not None and gate.judge(output, candidate.arithmetic).ok

        argument_sets = [state.arguments, *(fresh() for _ in range(copies - 1))]
        return CudaTimer(state.variant.function, argument_sets, device, fresh, is_right)


def _states(candidates: Sequence[Candidate]) -> list[tuple[Candidate, VariantState]]:
    return [(each, each.state) for each in candidates if each.state]


def _flag_eager_functions(candidate: Candidate) -> None:
    state = candidate.state
    assert state is not None
    if names := dynamo.functions_left_eager(partial(state.variant.function, *state.arguments)):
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
    kept = tuple(flag for flag in row.verdict.flags if flag.kind not in of_timing)
    row.verdict = replace(row.verdict, flags=kept)
    if restless:
        text = "other threads of this process kept running during the timing"
        row.flag(FlagKind.OTHER_THREADS, text)
    if isinstance(timer, HostTimer):
        row.calibration, row.pool_calibration = timer.calibration.core, timer.calibration.pool
        if timer.calibration.starved:
            row.flag(FlagKind.BUSY_MACHINE, "busy machine: its threads had to wait for cores")
    if isinstance(timer, CudaTimer):
        row.host_seconds, row.timer = timer.host_seconds, timer.method
        if timer.host_seconds > (1.0 if timer.method == GRAPH else 0.8) * seconds:
            row.flag(FlagKind.LAUNCH_BOUND, "launch-bound: the host needs as long as the device")


def _unit(state: VariantState, device: str) -> str:
    """Return the fastest arithmetic unit that the variant may use, which sets its roof."""
    dtypes, precision = _dtypes(state.copies).split(", "), state.variant.precision
    if device != "cpu":
        dtypes.append(str(precision).removeprefix("torch."))
        if state.settings.values.get("torch.backends.cuda.matmul.fp32_precision") == "tf32":
            dtypes += ["tf32"] * ("float32" in dtypes)
        for start, unit in _MATRIX_UNITS.items():
            if any(dtype.startswith(start) for dtype in dtypes):
                return unit
    return "f64" if "float64" in dtypes else "f32"


def _digest(parts: Sequence[object]) -> str:
    encoded = (x if isinstance(x, bytes) else ascii(stable_text(x)).encode() for x in parts)
    return hashlib.sha256(b"".join(encoded)).hexdigest()[:16]


def _dtypes(value: object) -> str:
    names = (str(array.dtype).removeprefix("torch.") for array in operands.arrays(value))
    return ", ".join(dict.fromkeys(names)) or "no array"
