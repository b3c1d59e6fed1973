"""Time a call on a GPU."""

import math
from collections.abc import Callable
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import torch

from workbench.experiment.operands import Arguments
from workbench.experiment.timing.rounds import SAMPLE_SECONDS, collector_paused

_ROTATION_IN_L2S = 3
_MOST_COPIES = 256
_SHORT_CALL_SECONDS = 200e-6


def copies_to_rotate(device: str, footprint_bytes: float) -> tuple[int, bool]:
    """How many copies of the operands to take in turn, and whether they do outgrow L2."""
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    needed = max(1, math.ceil(_ROTATION_IN_L2S * l2_bytes / max(footprint_bytes, 1)))
    return min(needed, _MOST_COPIES), needed <= _MOST_COPIES


class CudaTimer:
    """Device events around a batch of calls, replayed as a graph where the calls are short."""

    def __init__(
        self, function: Callable[..., Any], argument_sets: list[Arguments], device: str
    ) -> None:
        self._function, self._argument_sets, self._device = function, argument_sets, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self.calls = len(argument_sets)
        self.host_seconds = math.nan
        """What the host spends to launch one call."""

    @property
    def uses_graph(self) -> bool:
        return self._graph is not None

    def warm_up(self, seconds: float) -> None:
        with torch.cuda.device(self._device):
            deadline = perf_counter() + min(seconds, 0.05)
            timings = [self._time(self._launch)]
            while perf_counter() < deadline:  # An idle GPU takes a while to raise its clock.
                timings.append(self._time(self._launch))
            call_seconds, self.host_seconds = (min(times) for times in zip(*timings, strict=True))
            copies = len(self._argument_sets)
            self.calls = copies * math.ceil(SAMPLE_SECONDS / max(call_seconds, 1e-6) / copies)
            if call_seconds < _SHORT_CALL_SECONDS:
                self._capture()

    def sample(self, settle: Callable[[], bool]) -> float:
        settle()
        run = self._launch if self._graph is None else self._graph.replay
        with torch.cuda.device(self._device):
            return self._time(run, lead_in=True)[0]

    def _launch(self) -> None:
        for arguments in islice(cycle(self._argument_sets), self.calls):
            self._function(*arguments)

    def _capture(self) -> None:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph):
                self._launch()
        except RuntimeError:
            # A call that synchronizes cannot be captured, and is timed launch by launch.
            torch.cuda.set_stream(stream)
        else:
            self._graph = graph

    def _time(self, run: Callable[[], None], lead_in: bool = False) -> tuple[float, float]:
        """Seconds a call, on the device and on the host."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        with collector_paused():
            if lead_in:
                run()  # Keeps the device busy, so that the first launch's latency is not timed.
            start.record()
            began = perf_counter()
            run()
            host_seconds = perf_counter() - began
            stop.record()
        torch.cuda.synchronize()
        return start.elapsed_time(stop) / 1e3 / self.calls, host_seconds / self.calls
