"""Fake streams, events and device guards, for one GPU that does all its work at once.

Streams matter only to the capture of a CUDA graph: work on a capturing stream is recorded, and not
done. Another stream joins the capture by waiting for an event of a capturing one.
"""

import itertools
import math
from collections import Counter
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from workbench.emulator.fake_cuda.devices import require_device_zero
from workbench.emulator.fake_cuda.sides import GPU

_numbers = itertools.count()


@dataclass(eq=False)
class Capture:
    origin: "Stream"
    pool: list[torch.UntypedStorage]
    """This keeps alive what the capture allocates."""
    nodes: list[Any] = field(default_factory=list)
    clocks: dict["Stream", Counter["Stream"]] = field(default_factory=dict)
    """For each capturing stream, how many nodes of each stream its next work comes after."""
    failure: str | None = None

    def add(self, node: Any) -> None:
        self.nodes.append(node)
        self.clocks[current_stream()][current_stream()] += 1

    @property
    def is_joined(self) -> bool:
        return all(clock <= self.clocks[self.origin] for clock in self.clocks.values())

    def refuse(self, what: str, advice: str = "Do it before or after the capture.") -> NoReturn:
        """Raise CUDA's error for a wait in a capture. The capture is lost, even if it is caught."""
        self.failure = self.failure or what
        error = torch.AcceleratorError(
            "CUDA error: operation not permitted when stream is capturing"
        )
        error.add_note(f"{what} waits for the GPU, which a CUDA graph cannot record. {advice}")
        raise error


open_capture: ContextVar[Capture | None] = ContextVar("capture", default=None)


class Event:
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.capture: Capture | None = None
        self.clock: Counter[Stream] = Counter()

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or current_stream()
        self.capture = stream.capture
        self.clock = self.capture.clocks[stream].copy() if self.capture else Counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        if self.capture and self.capture is open_capture.get():
            stream, clocks = stream or current_stream(), self.capture.clocks
            clocks[stream] = clocks.get(stream, Counter()) | self.clock

    def synchronize(self) -> None:
        if self.capture and self.capture is open_capture.get():
            self.capture.refuse("Asking about a captured event")

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, _end: "Event") -> float:
        """Nothing is measured. NaN would stop a benchmark that sizes its loop by the result."""
        return math.inf


class Stream:
    device, device_index, priority = GPU, 0, 0

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.cuda_stream = self.stream_id = next(_numbers)
        self._outer: list[Stream] = []

    def __enter__(self) -> "Stream":
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_error: object) -> None:
        set_stream(self._outer.pop())

    @property
    def capture(self) -> Capture | None:
        capture = open_capture.get()
        return capture if capture and self in capture.clocks else None

    def is_capturing(self) -> bool:
        return self.capture is not None

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        if capture := self.capture:
            capture.refuse("Asking about a capturing stream")

    def query(self) -> bool:
        self.synchronize()
        return True


DEFAULT_STREAM = Stream()
_current = ContextVar("stream", default=DEFAULT_STREAM)


def current_stream(device: object = None) -> Stream:
    return _current.get()


def set_stream(stream: Stream | None) -> None:
    _current.set(stream or current_stream())


def current_capture() -> Capture | None:
    """Return the capture that records what is now given to the GPU, if there is one."""
    return open_capture.get() and current_stream().capture


def synchronize(device: object = None) -> None:
    if capture := open_capture.get():
        capture.refuse("synchronize()")


def nothing(*_args: Any, **_kwargs: Any) -> None:
    """The call has no effect that code could see."""


def set_device(device: Any) -> None:
    require_device_zero(device if isinstance(device, int) else torch.device(device).index)


class DeviceGuard(nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        if device not in (None, -1):
            set_device(device)


class DeviceOf(nullcontext[None]):
    def __init__(self, _tensor: object) -> None:
        super().__init__()
