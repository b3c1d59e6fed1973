"""Measure one case: make its inputs, gate each variant, and time those that pass."""

import dataclasses
import math
import random
import statistics
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from workbench.arguments import as_amount
from workbench.experiment import evidence, operands
from workbench.experiment.cases import Case, encode, for_case
from workbench.experiment.definition import Definition, Options
from workbench.experiment.gate.admission import Admission, Attempt
from workbench.experiment.records import RESERVED, Finished, Row
from workbench.experiment.timing import pools
from workbench.experiment.timing.cuda import CudaTimer, copies_to_rotate
from workbench.experiment.timing.rounds import HostTimer, Timer, cache_flusher, paired_rounds
from workbench.machine import Ceilings, Machine, measured_ceilings, this_machine

SET_UP, HARNESS = -1, -2
Watch = Callable[[int], None]
"""Told what is about to run: a variant's index, SET_UP (inputs and reference) or HARNESS."""
Losses = Mapping[str, tuple[str, str]]
"""The status and message of each variant that must not run again."""

_MESSAGE_CHARACTERS = 2000


class DeviceLostError(RuntimeError):
    """A kernel has poisoned the GPU's context: nothing more can run in this process."""


def measure_case(
    definition: Definition,
    case: Case,
    options: Options,
    losses: Losses | None = None,
    watch: Watch = lambda step: None,
) -> Finished:
    threads = options.threads or torch.get_num_threads()
    measurement = _Measurement(definition, case, options, threads, watch)
    for name, (status, message) in (losses or {}).items():
        measurement.drop(name, status, message)
    with pools.limited(threads):
        measurement.run()
        watch(HARNESS)
        return measurement.finish()


class _Measurement:
    def __init__(
        self, definition: Definition, case: Case, options: Options, threads: int, watch: Watch
    ) -> None:
        self._definition, self._case, self._options = definition, case, options
        self._threads, self._watch, self._step = threads, watch, SET_UP
        self._rows = {name: Row(encode(case), name, "ok") for name in definition.variants}
        self._devices: dict[str, str] = {}
        self._written_bytes: dict[str, int] = {}
        self._in_place: set[str] = set()
        self._dtypes: dict[str, str] = {}
        self._blind_spots: dict[str, list[str]] = {}

    def drop(self, name: str, status: str, message: str) -> None:
        printable = message.encode(errors="backslashreplace").decode()
        self._rows[name].status, self._rows[name].message = status, printable

    def run(self) -> None:
        for name in self._standing():
            with self._guard(name):
                if reason := for_case(self._definition.variants[name].skip, self._case):
                    self.drop(name, "skipped", reason if isinstance(reason, str) else "")
        if not self._standing():
            return
        self._enter(SET_UP)
        stage = "flops, bytes, rtol or atol"
        try:
            amounts = {name: self._amount(name) for name in self._definition.amounts}
            stage = "inputs"
            with _seeded(self._options.seed), self._definition.running():
                inputs = operands.as_arguments(for_case(self._definition.inputs, self._case))
            stage = "the reference, or copying the inputs for it,"
            admission = Admission(
                self._definition, inputs, amounts["rtol"], amounts["atol"], self._beat
            )
        except (Exception, SystemExit) as error:
            _require_device(error)
            for name in self._standing():
                self.drop(name, "error", f"{stage} raised {_explain(error)}")
            return

        arguments = {}
        for name in self._standing():
            with self._guard(name):
                arguments[name] = self._admit(name, admission)
        self._weigh(admission.read_bytes(), amounts["bytes"], amounts["flops"])
        self._flag_mixed_dtypes()
        evidence.flag_same_code(list(self._rows.values()))
        timers = self._timers(admission, arguments)
        del admission, arguments, inputs
        # Again, since the first calls may have loaded or started a pool.
        with pools.limited(self._threads):
            self._time(timers)

    def finish(self) -> Finished:
        machines: dict[str, Machine] = {}
        usual = next(iter(self._devices.values()), "cpu")
        for name, row in self._rows.items():
            device = self._devices.get(name, usual)
            if device not in machines:
                machine = this_machine(device, self._threads)
                machines[device] = dataclasses.replace(machine, ceilings=self._ceilings(device))
            row.machine = machines[device].id
        return Finished(list(self._rows.values()), {m.id: m for m in machines.values()})

    def _ceilings(self, device: str) -> Ceilings | None:
        if isinstance(self._options.ceilings, Ceilings):
            return self._options.ceilings
        if not self._options.ceilings or device not in map(self._devices.get, self._standing()):
            return None
        try:
            return measured_ceilings(device, self._threads)
        except Exception as error:  # The timings are worth keeping without a roof.
            warnings.warn(f"No ceilings for {device}: {_explain(error)}", stacklevel=2)
            return None

    def _enter(self, step: int) -> None:
        self._step = step
        self._beat()

    def _beat(self) -> None:
        self._watch(self._step)

    def _standing(self) -> list[str]:
        return [name for name, row in self._rows.items() if row.status == "ok"]

    def _amount(self, name: str) -> float | None:
        value = for_case(self._definition.amounts[name], self._case)
        return None if value is None else as_amount(name, value)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        self._enter(list(self._rows).index(name))
        pools.hold_torch_to(self._threads)
        try:
            yield
        except (Exception, SystemExit) as error:
            _require_device(error)
            self.drop(name, "error", _explain(error))

    def _admit(self, name: str, admission: Admission) -> operands.Arguments:
        """Gate a variant and note all that its first call shows. Returns what to time it on."""
        variant, row = self._definition.variants[name], self._rows[name]
        attempt = admission.attempt(variant)
        self._note(name, attempt)
        judgement = admission.judge(attempt)
        row.error, row.abs_error = judgement.error, judgement.abs_error
        if not judgement.ok:
            self.drop(name, "wrong", judgement.message[:_MESSAGE_CHARACTERS])
            return ()
        dtypes = self._dtypes[name] = _dtypes(attempt.output)
        if dtypes not in self._blind_spots:
            self._blind_spots[dtypes] = admission.blind_spots(attempt)
        if spots := self._blind_spots[dtypes]:
            row.flags.append(f"weak gate: {' and '.join(spots)} would pass too")
        for place in admission.overwritten_inputs(attempt):
            row.flags.append(f"overwrites inputs[{place}], and is timed on what it leaves there")
        row.unit = variant.unit or ("f64" if "float64" in _dtypes(attempt.copies) else "f32")
        if admission.works_in_place(attempt):
            self._in_place.add(name)
        arguments = admission.timing_arguments(attempt)

        untimed = attempt.observation.untimed
        if self._definition.inspect or any(v.expect for v in self._definition.variants.values()):
            wanted = self._definition.inspect
            wanted = wanted if isinstance(wanted, str) else self._definition.target or wanted
            target = evidence.target(wanted, attempt.device, bool(untimed))
            self._beat()
            evidence.record(row, variant.function, attempt.arguments, variant.expect, target)
        if untimed:
            self.drop(name, "untimed", untimed)
        return arguments

    def _note(self, name: str, attempt: Attempt) -> None:
        if not attempt.device.startswith(("cpu", "cuda")):
            raise ValueError(f"there is no timer for {attempt.device}; use the CPU or CUDA.")
        counts = attempt.observation.counts
        if clashes := sorted(counts.keys() & (RESERVED | self._case.keys())):
            raise ValueError(f"the count {clashes[0]!r} is already a column; rename it.")
        self._rows[name].counts = {key: float(amount) for key, amount in counts.items()}
        self._rows[name].compile_seconds = attempt.seconds
        self._devices[name] = attempt.device
        self._written_bytes[name] = operands.count_bytes(attempt.output)

    def _weigh(self, read: int, stated_bytes: float | None, flops: float | None) -> None:
        for name, written in self._written_bytes.items():
            row = self._rows[name]
            row.flops = math.nan if flops is None else flops
            row.bytes = float(
                (read + written or math.nan) if stated_bytes is None else stated_bytes
            )
            footprint = read if name in self._in_place else read + written
            row.working_set_bytes = float(min(footprint, row.bytes) if read else row.bytes)

    def _flag_mixed_dtypes(self) -> None:
        """The tolerance follows the output's dtype, so a narrower output has an easier gate."""
        first = next(iter(self._dtypes), None)
        for name, dtypes in self._dtypes.items():
            if first is not None and dtypes != self._dtypes[first]:
                flag = f"returns {dtypes}, where {first!r} returns {self._dtypes[first]}"
                self._rows[name].flags.append(flag)

    def _timers(
        self, admission: Admission, arguments: Mapping[str, operands.Arguments]
    ) -> dict[str, Timer]:
        timers: dict[str, Timer] = {}
        flush = None
        for name in self._standing():
            variant, row = self._definition.variants[name], self._rows[name]
            if (device := self._devices[name]) == "cpu":
                row.cache = self._options.cache or "warm"
                if row.cache == "cold":
                    flush, row.working_set_bytes = flush or cache_flusher(), math.inf
                timers[name] = HostTimer(
                    variant.function, arguments[name], beat=self._beat, flush=flush
                )
                continue
            with self._guard(name):
                copies, cold = 1, False
                if self._options.cache != "warm" and row.working_set_bytes > 0:
                    # Only what is copied rotates: an output made by the call reuses one block.
                    held = operands.count_bytes(arguments[name]) or row.working_set_bytes
                    copies, cold = copies_to_rotate(device, held)
                row.cache = "cold" if cold else "warm"
                row.working_set_bytes *= copies
                others = [admission.fresh_arguments(variant)[1] for _ in range(copies - 1)]
                timers[name] = CudaTimer(variant.function, [arguments[name], *others], device)
        return timers

    def _time(self, timers: Mapping[str, Timer]) -> None:
        if not timers:
            return
        threads, options = pools.Pools(), self._options
        timed = paired_rounds(
            timers, threads, self._guard, rounds=options.rounds, budget=options.budget
        )
        for name, samples in timed.items():
            row, timer, seconds = self._rows[name], timers[name], statistics.median(samples)
            row.samples, row.calls_per_sample = samples, timer.calls
            row.compile_seconds = max(0.0, row.compile_seconds - seconds)
            if threads.restless:
                row.flags.append("other threads of this process kept running during the timing")
            if isinstance(timer, HostTimer):
                row.yardsticks, row.pool_yardsticks = timer.yardsticks.core, timer.yardsticks.pool
                if timer.yardsticks.starved:
                    row.flags.append("busy machine: its threads had to wait for cores")
            if isinstance(timer, CudaTimer):
                row.host_seconds = timer.host_seconds
                if timer.host_seconds > (1.0 if timer.uses_graph else 0.8) * seconds:
                    row.flags.append("launch-bound: the host needs as long as the device")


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
            raise DeviceLostError(f"The GPU's context is lost: {_explain(error)}") from error


def _explain(error: BaseException) -> str:
    """The error in a line or a few, with the place in the user's code that it came from."""
    text = f"{type(error).__name__}: {error}"[:_MESSAGE_CHARACTERS]
    for frame in traceback.extract_tb(error.__traceback__):
        file = Path(frame.filename)
        if not file.is_relative_to(Path(__file__).parent) and file.name != "contextlib.py":
            return f"{text} (in {frame.name}, line {frame.lineno})"
    return text
