"""Call one variant for the gate: first on buffers of its own, and later on those same buffers."""

import math
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch

from workbench import poison
from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Variant
from workbench.experiment.gate import buffers, outputs
from workbench.experiment.gate.arithmetic import Arithmetic
from workbench.experiment.gate.gate import Gate, Rules
from workbench.experiment.operands import Arguments, Array, arrays
from workbench.observation import Observation, observe

RECYCLED_BYTES = 32 * 2**20  # glibc hands larger blocks back, and they return as zeros.
_NUMPY_CACHED_BYTES = 1024


@dataclass
class Attempt:
    """What one checked call of a variant has returned, and what was seen of it."""

    output: Any
    seconds: float
    device: str
    observation: Observation
    arithmetic: Arithmetic
    on_return: list[bytes]
    """A sample of the output's memory, taken as the call returned."""
    left_a_thread: bool

    @classmethod
    def cut_short(cls) -> "Attempt":
        return cls(None, math.nan, "cpu", Observation(), Arithmetic(), [], left_a_thread=False)

    @property
    def has_changed(self) -> bool:
        return outputs.peek(self.output) != self.on_return


@dataclass(frozen=True)
class Sample:
    """Some of an array's values, which are enough to know the array again."""

    values: torch.Tensor
    size: int

    @classmethod
    def of(cls, array: Array) -> "Sample":
        tensor = operands.as_tensor(array)
        return cls(operands.sampled(tensor).to("cpu", copy=True), tensor.numel())

    def is_of(self, array: Array) -> bool:
        if not operands.is_numeric(array) or math.prod(array.shape) != self.size:
            return False
        return not buffers.differ(self.values, Sample.of(array).values.to(self.values.dtype))

    def is_of_an_input(self, gate: Gate) -> bool:
        """Return True if the array was a copy of an input that the reference reads."""
        return any(self.is_of(x) and not gate.ignores(name) for name, x in gate.given.items())

    @property
    def has_variety(self) -> bool:
        return buffers.differ(self.values[1:], self.values[:-1])


class VariantState:
    """A variant in one case, with its buffers and the settings of torch's that it has chosen."""

    def __init__(self, variant: Variant, rules: Rules, alternative: int = 0) -> None:
        self.variant, self._rules, self._alternative = variant, rules, alternative
        self.settings = torch_settings.Private()
        self.copies: Arguments = ()
        """This variant's private copies of the inputs."""
        self.arguments: Arguments = ()
        """The function's arguments, which `prepare` has made of the copies."""
        self.changed_by_prepare: set[str] = set()
        """The names of the inputs that `prepare` has written."""
        self.answer: list[object] = []
        """A fingerprint of the first call's output and effects."""
        self.is_emulated = False
        self.changed: list[str] = []
        """The names of the inputs that the first call has written."""
        self.workspaces: list[str] = []
        """Those of them that the reference does not read, and that the variant does not return."""
        self.prepared_and_written: dict[int, Sample] = {}
        """A sample of each array that `prepare` made and the first call wrote, from before it."""
        self.uses_up_inputs = False
        """Whether a call rightly changes what the next one reads."""
        self._outputs: list[tuple[str, int]] = []  # The device and the size of each.
        self._spare: Arguments = ()

    def afresh(self) -> "VariantState":
        """The same variant in the same configuration and order, with no buffers yet."""
        state = VariantState(self.variant, self._rules, self._alternative)
        state.is_emulated = self.is_emulated
        return state

    def start(self, gate: Gate) -> None:
        """Take new copies of the gate's inputs, and prepare them."""
        expected = arrays((gate.expected.output, gate.expected.gradients))
        self._outputs = [(operands.device_of(x), math.prod(x.shape)) for x in expected]
        self.copies = self._rules.copy(gate.inputs)
        self._prepare(gate)
        self.arguments = self._spare

    def inputs(self, gate: Gate) -> dict[str, Array]:
        """Return the arrays that the copies now hold under the names of the gate's inputs."""
        return {name: x for name, x in self._rules.named(self.copies).items() if name in gate.given}

    @property
    def has_hidden_state(self) -> bool:
        """True if `prepare` has made an object, into which no new values can be put."""
        return self.variant.prepare is not None and not buffers.can_hold(
            self.arguments, self.arguments
        )

    def call_on(self, gate: Gate) -> Attempt:
        """Call it on the gate's inputs, in the same buffers wherever the values fit them.

        A workspace keeps what it holds, as it does between timed calls.
        """
        kept = [id(x) for name, x in self.inputs(gate).items() if name in self.workspaces]
        if len(arrays(self.copies)) != len(arrays(gate.inputs)):  # One input may now hold another.
            self.copies = self._rules.copy(gate.inputs)
        copies = []
        for own, new in zip(self.copies, gate.inputs, strict=True):
            if fits := buffers.can_hold(own, new):
                buffers.refill(own, new, kept)
            copies.append(own if fits else self._rules.copy((new,))[0])
        self.copies = tuple(copies)
        self._prepare(gate)
        if self.variant.prepare is None or not buffers.can_hold(self.arguments, self._spare):
            self.arguments = self._spare
            return self.call()

        buffers.refill(self.arguments, self._spare, self._prepared_workspaces(gate))
        pairs = zip(arrays(self.arguments), arrays(self._spare), strict=True)
        unused = [new for old, new in pairs if not operands.overlap(old, new)]
        before = outputs.fingerprint(unused)
        attempt = self.call()
        if outputs.fingerprint(unused) != before:
            # `prepare` has tied the variant to its new buffers, by a plan or a table of pointers.
            self.start(gate)
            return self.call()
        return attempt

    def _prepared_workspaces(self, gate: Gate) -> Collection[int]:
        """Return the `id` of each written array that `prepare` fills the same way every time.

        A copy of an input that the reference reads is state, such as a momentum that starts at 0.
        """
        old, new = arrays(self.arguments), arrays(self._spare)
        return [
            id(old[place])
            for place, sample in self.prepared_and_written.items()
            if sample.is_of(new[place]) and not sample.is_of_an_input(gate)
        ]

    def _prepare(self, gate: Gate) -> None:
        self._spare = self.prepared(self.copies)  # It is held, since the variant may point to it.
        if self.variant.prepare is not None:
            own = self.inputs(gate).items()
            self.changed_by_prepare = {n for n, x in own if buffers.is_written(x, gate.given[n])}

    def prepared(self, copies: Arguments) -> Arguments:
        if self.variant.prepare is None:
            return copies
        self._poison_free_blocks()
        self._rules.beat()
        with self.settings.applied(), self._running():
            prepared = self.variant.prepare(*copies)
        if prepared is None:
            raise TypeError("prepare returned None; return the function's arguments.")
        return operands.as_arguments(prepared)

    def call(self) -> Attempt:
        arguments, threads = self.arguments, set(threading.enumerate())
        self._poison_free_blocks()
        self._rules.beat()
        with self.settings.applied(), observe() as observation, self._running():
            start = perf_counter()
            output = self.variant.function(*arguments)
            on_return = outputs.peek(output)
            left_a_thread = not threads.issuperset(threading.enumerate())
            device = "cpu"
            if self._rules.definition.target is None:
                device = operands.device_of((arguments, output))
            if device.startswith("cuda"):
                torch.cuda.synchronize(device)
            seconds = perf_counter() - start
        precision = self.variant.precision
        if device == "cpu":
            arithmetic = Arithmetic.of_launches(precision, observation.launches)
        else:
            dtypes = [x.dtype for x in arrays(arguments) if isinstance(x, torch.Tensor)]
            arithmetic = Arithmetic.on_a_gpu(precision, dtypes)
        return Attempt(output, seconds, device, observation, arithmetic, on_return, left_a_thread)

    def _running(self) -> AbstractContextManager[None]:
        # Without a target, only a call can tell whether new tensors are worth watching.
        return self._rules.definition.running(
            self.variant.waive, poisoning=self.is_emulated, alternative=self._alternative
        )

    def _poison_free_blocks(self) -> None:
        for device, elements in self._outputs:
            poison_free_blocks(device, elements)


def poison_free_blocks(device: str, elements: int) -> None:
    """Poison the free blocks that a new output may get, since they may hold right answers."""
    sizes = [elements * width for width in (2, 4, 8)]
    small = [size for size in sizes if size <= RECYCLED_BYTES // 4]
    word = int(poison.word(2)[0])
    # A GPU's allocator recycles blocks of any size.
    for group in [small * 3, *([size] * 2 for size in sizes[len(small) :] if device != "cpu")]:
        with suppress(torch.OutOfMemoryError):
            blocks = [
                torch.full((size // 2,), word, dtype=torch.int16, device=device) for size in group
            ]
            del blocks
    if device == "cpu":  # NumPy keeps a few small blocks of each size to itself.
        kept = [
            np.full(size // 2, word, np.int16) for size in sizes * 8 if size < _NUMPY_CACHED_BYTES
        ]
        del kept
