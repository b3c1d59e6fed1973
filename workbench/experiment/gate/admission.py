"""Put each variant of a case through the gate, so that none can borrow another's answer."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
import torch

from workbench.emulator.findings import Findings
from workbench.experiment import operands
from workbench.experiment.definition import Definition, Variant
from workbench.experiment.gate.judges import CustomGate, Judgement, ToleranceGate
from workbench.experiment.operands import Arguments, Array, arrays, overlap
from workbench.observation import Observation, observe

_RECYCLED_BYTES = 32 * 2**20  # glibc hands larger blocks back, and they return as zeros


@dataclass
class Attempt:
    """One checked call of a variant."""

    copies: Arguments
    arguments: Arguments
    output: Any
    seconds: float
    device: str
    observation: Observation

    @property
    def findings(self) -> Findings:
        findings = Findings()
        for finding in self.observation.findings:
            findings.add(finding)
        return findings


class Admission:
    """The inputs of one case, their reference result, and what the variants have shown of them.

    `beat` is called before each call of the user's code, so that a timeout holds for one call.
    """

    def __init__(
        self,
        definition: Definition,
        inputs: Arguments,
        rtol: float | None,
        atol: float | None,
        beat: Callable[[], None],
    ) -> None:
        self._definition, self._inputs, self._beat = definition, inputs, beat
        self._outputs: list[Array] = []  # Held, or `torch.empty` would hand them to the next.
        self._write_only: dict[int, bool] = {}
        self._expected = self._reference(self._copy_inputs())
        self._gate: CustomGate | ToleranceGate
        if definition.check is not None:
            self._gate = CustomGate(definition.check, inputs, self._expected)
        else:
            self._gate = ToleranceGate(self._expected, rtol, atol, _scalar_dtype(inputs))

    def fresh_arguments(
        self, variant: Variant, poisoning: bool = False
    ) -> tuple[Arguments, Arguments]:
        """A private copy of the inputs, and the arguments that the variant makes of it."""
        copies = self._copy_inputs()
        if variant.prepare is None:
            return copies, copies
        self._poison_free_blocks()
        self._beat()
        with self._definition.running(variant.waive, poisoning=poisoning):
            prepared = variant.prepare(*copies)
        if prepared is None:
            raise TypeError("prepare returned None; return the function's arguments.")
        return copies, operands.as_arguments(prepared)

    def attempt(self, variant: Variant) -> Attempt:
        attempt = self._call(variant)
        # Without a target, only a call can tell whether new tensors are worth watching.
        poisoning = bool(attempt.observation.launches) and self._definition.target is None
        if self._poison_borrowed_buffers(attempt) or poisoning:
            first_seconds = attempt.seconds
            attempt = self._call(variant, poisoning)
            attempt.seconds = first_seconds
        self._outputs += [x for x in arrays(attempt.output) if _may_be_recycled(x, variant)]
        return attempt

    def judge(self, attempt: Attempt) -> Judgement:
        self._beat()
        with self._judging():
            judgement = self._gate.judge(attempt.output)
        if errors := attempt.findings.errors:
            return replace(judgement, ok=False, message=repr(errors))
        return judgement

    def blind_spots(self, attempt: Attempt) -> list[str]:
        with self._judging():
            return self._gate.blind_spots(attempt.output)

    def timing_arguments(self, attempt: Attempt) -> Arguments:
        """The attempt's arguments, with the shared inputs in place of copies that it only read.

        That frees the copies, and keeps the luck of their addresses out of the comparison.
        """
        if attempt.arguments is not attempt.copies:
            return attempt.arguments
        return tuple(
            shared if _same_bits(own, shared) else own
            for own, shared in zip(attempt.copies, self._inputs, strict=True)
        )

    def overwritten_inputs(self, attempt: Attempt) -> list[int]:
        """The places of the inputs that the call changed, and did not return."""
        if attempt.arguments is not attempt.copies:
            return []
        outputs = arrays(attempt.output)
        return [
            place
            for place, (own, shared) in enumerate(zip(attempt.copies, self._inputs, strict=True))
            if _same_bits(own, shared) is False and not any(overlap(own, x) for x in outputs)
        ]

    def read_bytes(self) -> int:
        """Of the inputs, less those that have proved to be output buffers."""
        buffers = [x for i, x in enumerate(arrays(self._inputs)) if self._write_only.get(i)]
        return operands.count_bytes(self._inputs) - operands.count_bytes(buffers)

    def works_in_place(self, attempt: Attempt) -> bool:
        return any(not self._write_only.get(index) for index in _returned_inputs(attempt))

    def _judging(self) -> AbstractContextManager[None]:
        return self._definition.running() if self._definition.check else nullcontext()

    def _copy_inputs(self) -> Arguments:
        with self._definition.running():  # A copy of a stand-in GPU tensor must be one too.
            return operands.private_copy(self._inputs)

    def _reference(self, copies: Arguments) -> object:
        if self._definition.reference is None:
            return None
        self._beat()
        with self._definition.running():
            return self._definition.reference(*copies)

    def _call(self, variant: Variant, poisoning: bool = False) -> Attempt:
        copies, arguments = self.fresh_arguments(variant, poisoning)
        self._poison_free_blocks()
        self._beat()
        with observe() as observation, self._definition.running(variant.waive, poisoning=poisoning):
            start = perf_counter()
            output = variant.function(*arguments)
            device = "cpu" if self._definition.target else operands.device_of((arguments, output))
            if device.startswith("cuda"):
                torch.cuda.synchronize(device)
            seconds = perf_counter() - start
        if output is None:
            raise TypeError("the variant returned None; return its result, or the buffer it wrote.")
        return Attempt(copies, arguments, output, seconds, device, observation)

    def _poison_free_blocks(self) -> None:
        """Leave NaNs in the free blocks that a new output may get: they held right answers."""
        for array in arrays(self._expected):
            device = operands.device_of(array)
            sizes = [math.prod(array.shape) * width for width in (2, 4, 8)]
            small = [size for size in sizes if size <= _RECYCLED_BYTES // 4]
            _ = [torch.full((n,), 255, dtype=torch.uint8, device=device) for n in small * 3]

    def _poison_borrowed_buffers(self, attempt: Attempt) -> bool:
        """Wipe any buffer that may have held the answer before the call. Was there one?"""
        borrowed = [
            output
            for output in arrays(attempt.output)
            if any(overlap(output, earlier) for earlier in self._outputs)
        ]
        for index in _returned_inputs(attempt):
            if index not in self._write_only:
                self._write_only[index] = self._is_write_only(index)
                if self._write_only[index] and self._expected is not None:
                    borrowed.append(arrays(self._inputs)[index])
        for buffer in borrowed:
            operands.poison(buffer)
        return bool(borrowed)

    def _is_write_only(self, index: int) -> bool:
        """Whether the reference gives the same result with this input wiped."""
        if len(arrays(self._inputs)) == 1:
            return False
        if self._expected is None:
            return True
        try:
            copies = self._copy_inputs()
            operands.poison(arrays(copies)[index])
            return ToleranceGate(self._expected, 0, 0).judge(self._reference(copies)).ok
        except Exception:  # The reference did look at it.
            return False


def _returned_inputs(attempt: Attempt) -> list[int]:
    outputs = arrays(attempt.output)
    copies = enumerate(arrays(attempt.copies))
    return [index for index, copy in copies if any(overlap(copy, output) for output in outputs)]


def _may_be_recycled(output: Array, variant: Variant) -> bool:
    on_cpu = operands.device_of(output) == "cpu"
    return variant.prepare is not None or not on_cpu or output.nbytes <= _RECYCLED_BYTES


def _same_bits(own: object, shared: object) -> bool | None:
    """None where that cannot be told."""
    mine, theirs = arrays(own), arrays(shared)
    if not isinstance(own, torch.Tensor | np.ndarray) or len(mine) != 1:
        return None
    try:
        return operands.same_bits(mine[0], theirs[0])
    except (TypeError, RuntimeError):  # A dtype that torch cannot compare.
        return None


def _scalar_dtype(inputs: Arguments) -> torch.dtype:
    """A Python float made from f32 or narrower inputs was most likely summed in f32."""
    narrow = [x for x in arrays(inputs) if "float" in str(x.dtype) and x.itemsize < 8]
    return torch.float32 if narrow else torch.float64
