"""Fake streams, events, graphs and device guards, for one GPU that does all its work at once."""

import math
from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from workbench.emulator.fake_cuda.devices import require_device_zero
from workbench.emulator.fake_cuda.sides import GPU
from workbench.emulator.findings import EmulationError


def nothing(*_args: Any, **_kwargs: Any) -> None:
    """There is nothing to wait for, since all work is done by the time that its call returns."""


def set_device(device: Any) -> None:
    require_device_zero(device if isinstance(device, int) else torch.device(device).index)


def no_graphs(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise EmulationError("The emulator cannot capture a CUDA graph; call the code directly.")


class Graph:
    __init__ = no_graphs


class Event:
    __init__ = record = wait = synchronize = nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, _end: "Event") -> float:
        """Nothing is measured. NaN would stop a benchmark that sizes its loop by the result."""
        return math.inf


class Stream:
    __init__ = __exit__ = synchronize = wait_event = wait_stream = nothing
    query = Event.query
    device, device_index, cuda_stream, stream_id = GPU, 0, 0, 0

    def __enter__(self) -> "Stream":
        return self

    def is_capturing(self) -> bool:
        return False

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


class DeviceGuard(nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        if device not in (None, -1):
            set_device(device)


class DeviceOf(nullcontext[None]):
    def __init__(self, _tensor: object) -> None:
        super().__init__()
