"""Call one variant for the gate: first on buffers of its own, and later on those same buffers."""

import math
import threading
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from workbench.emulator.findings import Findings
from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Variant
from workbench.experiment.gate import buffers, outputs
from workbench.experiment.gate.gate import Rules
from workbench.experiment.operands import Arguments, arrays
from workbench.observation import Observation, observe

RECYCLED_BYTES = 32 * 2**20  # glibc hands larger blocks back, and they return as zeros


@dataclass
class Attempt:
    """One checked call."""

    output: Any
    seconds: float
    device: str
    observation: Observation
    on_return: list[bytes]
    """Some of the output's memory."""
    left_a_thread: bool

    @property
    def findings(self) -> Findings:
        findings = Findings()
        for finding in self.observation.findings:
            findings.add(finding)
        return findings

    @property
    def has_changed(self) -> bool:
        return outputs.peek(self.output) != self.on_return


class VariantState:
    """A variant in one case, with its buffers and the settings of torch's that it has chosen."""

    def __init__(self, variant: Variant, rules: Rules) -> None:
        self.variant, self._rules = variant, rules
        self.settings = torch_settings.Private()
        self.copies: Arguments = ()
        """Of the inputs."""
        self.arguments: Arguments = ()
        """What `prepare` has made of them."""
        self.answer: list[object] = []
        """The fingerprint of its first output."""
        self.is_emulated = False
        self._outputs: list[tuple[str, int]] = []  # Devices and elements.
        self.overwrites = False
        """Whether a call changes what the next one reads."""
        self.workspaces: dict[int, bytes] = {}
        """The fill of each cleared array among the arguments, by its place among their arrays."""
        self.written: list[int] = []
        """The places of the other arrays that its first call changed."""
        self._spare: Arguments = ()

    def start(self, inputs: Arguments, expected: object) -> None:
        self._outputs = [(operands.device_of(x), math.prod(x.shape)) for x in arrays(expected)]
        self.copies = self._rules.copy(inputs)
        self.arguments = self.prepared(self.copies)

    @property
    def has_hidden_state(self) -> bool:
        """Whether `prepare` has made something into which no new values can be put."""
        return self.variant.prepare is not None and not self._can_refill(self.arguments)

    def call_on(self, values: Arguments) -> Attempt:
        """Go on in the same buffers wherever `values` fit them.

        A workspace that would get the same fill again keeps what it holds, as in a timed call.
        """
        copies, is_prepared = [], self.variant.prepare is not None
        kept = self._uncleared(values) if not is_prepared else []
        for own, new in zip(self.copies, values, strict=True):
            if fits := buffers.can_hold(own, new):
                buffers.refill(own, new, kept)
            copies.append(own if fits else self._rules.copy((new,))[0])
        self.copies = tuple(copies)
        prepared = self._spare = self.prepared(self.copies)  # Held: it may have been bound.
        if not (is_prepared and self._can_refill(prepared)):
            self.arguments = prepared
            return self.call()

        buffers.refill(self.arguments, prepared, self._uncleared(prepared))
        pairs = zip(arrays(self.arguments), arrays(prepared), strict=True)
        unused = [new for old, new in pairs if not operands.overlap(old, new)]
        before = outputs.fingerprint(unused)
        attempt = self.call()
        if outputs.fingerprint(unused) != before:  # `prepare` has tied the variant to them.
            self.arguments = self.prepared(self.copies)
            return self.call()
        return attempt

    def _can_refill(self, prepared: Arguments) -> bool:
        has_table = any(map(buffers.may_hold_addresses, arrays(prepared)))
        return not has_table and buffers.can_hold(self.arguments, prepared)

    def _uncleared(self, new: Arguments) -> list[int]:
        pairs = enumerate(zip(arrays(self.arguments), arrays(new), strict=False))
        return [
            id(old)
            for place, (old, fresh) in pairs
            if place in self.workspaces and self.workspaces[place] == buffers.fill_of(fresh)
        ]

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
        if output is None:
            raise TypeError("the variant returned None; return its result, or the buffer it wrote.")
        return Attempt(output, seconds, device, observation, on_return, left_a_thread)

    def _running(self) -> Any:
        # Without a target, only a call can tell whether new tensors are worth watching.
        return self._rules.definition.running(self.variant.waive, poisoning=self.is_emulated)

    def _poison_free_blocks(self) -> None:
        for device, elements in self._outputs:
            poison_free_blocks(device, elements)


def poison_free_blocks(device: str, elements: int) -> None:
    """Leave NaNs in the free blocks that a new output may get: they held right answers."""
    sizes = [elements * width for width in (2, 4, 8)]
    small = [size for size in sizes if size <= RECYCLED_BYTES // 4]
    # A GPU's allocator recycles blocks of any size.
    for group in [small * 3, *([size] * 2 for size in sizes[len(small) :] if device != "cpu")]:
        with suppress(torch.OutOfMemoryError):
            blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in group]
            del blocks
