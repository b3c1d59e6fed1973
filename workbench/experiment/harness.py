"""The seam for measuring: a case's inputs and reference, made once, for any number of variants.

    harness = Harness(definition, case, options)
    candidates = [harness.check(name, variant) for name, variant in variants.items()]
    harness.time(candidates, rounds=30, budget=5.0)

Checks and timings may come in any order, so a search can time a few, drop some and check more.
"""

import math
import random
import statistics
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from workbench.arguments import as_amount
from workbench.experiment import emulated, evidence, operands
from workbench.experiment.cases import Case, encode, for_case
from workbench.experiment.definition import Definition, Options, Variant
from workbench.experiment.gate.admission import Admission, Attempt
from workbench.experiment.records import RESERVED, FlagKind, Row
from workbench.experiment.timing import pools
from workbench.experiment.timing.cuda import CudaTimer, copies_to_rotate
from workbench.experiment.timing.rounds import HostTimer, Timer, cache_flusher, paired_rounds

Heartbeat = Callable[[str | None], None]
"""Is called before each call of the user's code, with the variant's name, or None in set-up."""

_MESSAGE_CHARACTERS = 2000


class DeviceLostError(RuntimeError):
    """A kernel has poisoned the GPU's context: nothing more can run in this process."""


class SetUpError(Exception):
    """The case's inputs, reference or amounts could not be made."""


@dataclass
class Candidate:
    """A variant in one case, and what its checked call has shown."""

    variant: Variant
    row: Row
    device: str | None = None
    """None until a call has returned."""
    arguments: operands.Arguments = ()
    first_call_seconds: float = math.nan
    written_bytes: int = 0
    works_in_place: bool = False
    output_dtypes: str | None = None
    """None unless the output was right."""

    @property
    def is_ok(self) -> bool:
        return self.row.status == "ok"

    def drop(self, status: str, message: str) -> None:
        self.row.status = status
        self.row.message = message.encode(errors="backslashreplace").decode()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """What the block raises becomes this row's status."""
        try:
            yield
        except (Exception, SystemExit) as error:
            _require_device(error)
            self.drop("error", explain(error))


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
        self._running: str | None = None
        self._blind_spots: dict[str, list[str]] = {}
        self._beat()
        stage = "flops, bytes, rtol or atol"
        try:
            with pools.limited(self._threads):
                self._amounts = {name: self._amount(name) for name in definition.amounts}
                stage = "inputs"
                with _seeded(options.seed), definition.running():
                    inputs = operands.as_arguments(for_case(definition.inputs, case))
                stage = "the reference, or copying the inputs for it,"
                rtol, atol = self._amounts["rtol"], self._amounts["atol"]
                self._admission = Admission(definition, inputs, rtol, atol, self._beat)
        except (Exception, SystemExit) as error:
            _require_device(error)
            raise SetUpError(f"{stage} raised {explain(error)}") from error

    def check(self, name: str, variant: Variant) -> Candidate:
        """Put a variant through the gate. It can be timed if its row is `ok`."""
        candidate = Candidate(variant, Row(encode(self._case), name, "ok"))
        with pools.limited(self._threads), self._guard(candidate):
            attempt = self._admission.attempt(variant)
            self._note_call(candidate, attempt)
            judgement = self._admission.judge(attempt)
            candidate.row.error, candidate.row.abs_error = judgement.error, judgement.abs_error
            if judgement.ok:
                self._note_pass(candidate, attempt)
                emulated.record(
                    candidate.row, attempt.findings, attempt.observation.launches, self._case
                )
            else:
                candidate.drop("wrong", judgement.message[:_MESSAGE_CHARACTERS])
                emulated.record(candidate.row, attempt.findings, [], self._case)
        return candidate

    def time(
        self, candidates: Sequence[Candidate], *, rounds: int, budget: float, last: bool = False
    ) -> None:
        """Time those that are `ok` side by side, in place of any earlier samples.

        `last` frees the reference and the checked outputs first. Nothing can be checked after it.
        """
        self._count_work(candidates)
        timers = self._timers([candidate for candidate in candidates if candidate.is_ok])
        if last:
            del self._admission
        if not timers:
            return
        by_name, threads = {each.row.variant: each for each in candidates}, pools.Pools()
        with pools.limited(self._threads):  # The first calls may have loaded or started a pool.
            timed = paired_rounds(
                timers,
                threads,
                lambda name: self._guard(by_name[name]),
                rounds=rounds,
                budget=budget,
            )
        for name, samples in timed.items():
            _note_timing(by_name[name], timers[name], samples, bool(threads.restless))

    def _beat(self) -> None:
        self._heartbeat(self._running)

    @contextmanager
    def _guard(self, candidate: Candidate) -> Iterator[None]:
        self._running = candidate.row.variant
        self._beat()
        pools.hold_torch_to(self._threads)
        with candidate.guarded():
            yield

    def _amount(self, name: str) -> float | None:
        value = for_case(self._definition.amounts[name], self._case)
        return None if value is None else as_amount(name, value)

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

    def _note_pass(self, candidate: Candidate, attempt: Attempt) -> None:
        variant, row, admission = candidate.variant, candidate.row, self._admission
        dtypes = candidate.output_dtypes = _dtypes(attempt.output)
        if dtypes not in self._blind_spots:
            self._blind_spots[dtypes] = admission.blind_spots(attempt)
        if spots := self._blind_spots[dtypes]:
            row.flag(FlagKind.WEAK_GATE, f"weak gate: {' and '.join(spots)} would pass too")
        for place in admission.overwritten_inputs(attempt):
            text = f"overwrites inputs[{place}], and is timed on what it leaves there"
            row.flag(FlagKind.OVERWRITES_INPUT, text)
        row.unit = variant.unit or ("f64" if "float64" in _dtypes(attempt.copies) else "f32")
        candidate.works_in_place = admission.works_in_place(attempt)
        candidate.arguments = admission.timing_arguments(attempt)

        definition, untimed = self._definition, attempt.observation.untimed
        if definition.inspect or any(v.expect for v in (variant, *definition.variants.values())):
            named = definition.inspect if isinstance(definition.inspect, str) else definition.target
            target = evidence.target(named, attempt.device, bool(untimed))
            self._beat()
            evidence.record(row, variant.function, attempt.arguments, variant.expect, target)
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

    def _timers(self, candidates: Sequence[Candidate]) -> dict[str, Timer]:
        timers: dict[str, Timer] = {}
        flush = None
        for candidate in candidates:
            function, row = candidate.variant.function, candidate.row
            if candidate.device != "cpu":
                with self._guard(candidate):
                    timers[row.variant] = self._cuda_timer(candidate)
                continue
            row.cache = self._options.cache or "warm"
            if row.cache == "cold":
                flush, row.working_set_bytes = flush or cache_flusher(), math.inf
            beat = partial(self._heartbeat, row.variant)
            timers[row.variant] = HostTimer(function, candidate.arguments, beat=beat, flush=flush)
        return timers

    def _cuda_timer(self, candidate: Candidate) -> CudaTimer:
        variant, row, device = candidate.variant, candidate.row, str(candidate.device)
        copies, cold = 1, False
        if self._options.cache != "warm" and row.working_set_bytes > 0:
            # Only what is copied rotates: an output made by the call reuses one block.
            held = operands.count_bytes(candidate.arguments) or row.working_set_bytes
            copies, cold = copies_to_rotate(device, held)
        row.cache = "cold" if cold else "warm"
        row.working_set_bytes *= copies
        others = [self._admission.fresh_arguments(variant)[1] for _ in range(copies - 1)]
        return CudaTimer(variant.function, [candidate.arguments, *others], device)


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
        row.host_seconds = timer.host_seconds
        if timer.host_seconds > (1.0 if timer.uses_graph else 0.8) * seconds:
            row.flag(FlagKind.LAUNCH_BOUND, "launch-bound: the host needs as long as the device")


def _dtypes(value: object) -> str:
    names = (str(array.dtype).removeprefix("torch.") for array in operands.arrays(value))
    return ", ".join(dict.fromkeys(names)) or "no array"


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and `random`, and give the caller's streams back afterwards."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        np.random.seed(seed)
        random.seed(int(seed))
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _require_device(error: BaseException) -> None:
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            raise DeviceLostError(f"The GPU's context is lost: {explain(error)}") from error


def explain(error: BaseException) -> str:
    """The error in a line or a few, with the place in the user's code that it came from."""
    text = f"{type(error).__name__}: {error}"[:_MESSAGE_CHARACTERS]
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename)
        if not file.is_relative_to(Path(__file__).parent) and file.name != "contextlib.py":
            return f"{text} (in {frame.name}, line {frame.lineno})"
    return text
