"""Time calls on a GPU, by one method for all the variants of a case."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import torch

from workbench import poison
from workbench.experiment import operands
from workbench.experiment.operands import Arguments, arrays, as_tensor, leaves
from workbench.experiment.timing.rounds import SAMPLE_SECONDS, Guard, collector_paused
from workbench.patches import replace

GRAPH, EVENTS, WALL_CLOCK = "graph", "events", "wall clock"

_ROTATION_IN_CACHES = 3
_HIP_CACHE_BYTES = 256 << 20  # torch reports an MI300X's L2, in front of a cache of this size.
_MOST_COPIES = 256
_SHORT_CALL_SECONDS = 200e-6
_SURVEYS = 3
_UNSEEN_SHARE, _SYNC_SECONDS = 1.1, 100e-6


def copies_to_rotate(device: str, footprint_bytes: float) -> tuple[int, bool]:
    """Return how many copies of the operands to rotate, and whether they outgrow the cache."""
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    if torch.version.hip:
        cache_bytes = max(cache_bytes, _HIP_CACHE_BYTES)
    needed = max(1, math.ceil(_ROTATION_IN_CACHES * cache_bytes / max(footprint_bytes, 1)))
    return min(needed, _MOST_COPIES), needed <= _MOST_COPIES


class _Timing(NamedTuple):
    """The seconds per call between two events, on the host, and until the device is idle."""

    events: float
    host: float
    wall: float


class CudaTimer:
    """`fresh` makes a set of arguments, and `is_right` judges the output of a call on one."""

    def __init__(
        self,
        function: Callable[..., Any],
        argument_sets: list[Arguments],
        device: str,
        fresh: Callable[[], Arguments],
        is_right: Callable[[object], bool],
    ) -> None:
        self._function, self._argument_sets, self._device = function, argument_sets, device
        self._fresh, self._is_right = fresh, is_right
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output_blocks = 1
        self.method = EVENTS
        self.calls = len(argument_sets)
        self.host_seconds = math.nan
        """What the host spends to launch one call."""
        self.is_short = self.leaves_the_stream = False

    def survey(self) -> None:
        """Size the batch, and hold the events against a wall clock."""
        with torch.cuda.device(self._device):
            output_bytes = operands.count_bytes(self._function(*self._argument_sets[0]))
            enough, _ = copies_to_rotate(self._device, output_bytes)
            self._output_blocks = min(enough, len(self._argument_sets))
            self._time(self._launch)
            copies, seconds = len(self._argument_sets), max(self._time(self._launch).wall, 1e-6)
            self.calls = copies * math.ceil(SAMPLE_SECONDS / seconds / copies)
            timings = [self._time(self._launch) for _ in range(_SURVEYS)]
        best = _Timing(*map(min, zip(*timings, strict=True)))
        self.host_seconds, self.is_short = best.host, best.events < _SHORT_CALL_SECONDS
        self.leaves_the_stream = (
            best.wall > _UNSEEN_SHARE * best.events + _SYNC_SECONDS / self.calls
        )

    def capture(self) -> bool:
        """Try to capture the calls in a graph. Return True if it holds all of their work."""
        with torch.cuda.device(self._device):
            if not self._synchronizes() and self._replays_whole():
                self._graph = self._captured(self._launch)[0]
        return self._graph is not None

    def warm_up(self, seconds: float) -> None:
        if self.method != GRAPH:
            self._graph = None
        deadline = perf_counter() + min(seconds, 0.05)
        while perf_counter() < deadline:  # An idle GPU takes a while to raise its clock.
            self.sample(lambda: False)

    def sample(self, settle: Callable[[], bool]) -> float:
        settle()
        run = self._graph.replay if self._graph and self.method == GRAPH else self._launch
        with torch.cuda.device(self._device):
            if self.method == WALL_CLOCK:
                return self._time(run).wall
            return self._time(run, lead_in=True).events

    def _launch(self) -> None:
        # A freed output's block would go to the next call, whose writes would then stay in L2.
        held: deque[object] = deque(maxlen=self._output_blocks - 1)
        for arguments in islice(cycle(self._argument_sets), self.calls):
            held.append(self._function(*arguments))

    def _synchronizes(self) -> bool:
        """Return True if a call waits for the device, which would make a capture fail."""
        try:
            with _syncs_refused():
                self._function(*self._argument_sets[0])
        except RuntimeError:
            return True
        return False

    def _replays_whole(self) -> bool:
        """Return True if replaying a captured call gives the right output.

        A kernel on another stream runs during the capture and not in a replay. The inputs are wiped
        for the capture, so such a kernel cannot leave a right output behind.
        """
        arguments, output = self._fresh(), self._function(*self._argument_sets[0])
        if any(operands.is_foreign_gpu_array(x) for _, x in leaves((arguments, output))):
            return False  # Their libraries keep streams of their own.
        tensors = [x for x in arrays(arguments) if operands.device_of(x) != "cpu"]
        saved = [(x, as_tensor(x).clone()) for x in tensors if operands.is_numeric(x)]
        try:
            for tensor, _ in saved:
                operands.wipe(tensor)
            graph, output = self._captured(lambda: self._function(*arguments))
            torch.cuda.synchronize()
            for array in arrays(output):
                poison.fill(array)
        finally:  # `prepare` may have handed on the user's own tensors.
            for tensor, values in saved:
                operands.assign(tensor, values)
        if graph is None:
            return False
        graph.replay()
        torch.cuda.synchronize()
        return self._is_right(output)

    def _captured(self, run: Callable[[], object]) -> tuple[torch.cuda.CUDAGraph | None, object]:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # torch's own capture stream belongs to the first device that was captured on.
        stream, pool = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()
        with warnings.catch_warnings(action="ignore"):  # torch warns of an empty graph.
            try:
                with torch.cuda.graph(graph, pool=pool, stream=stream), _syncs_refused():
                    return graph, run()
            except RuntimeError:
                torch.cuda.set_stream(current)
                # After a broken capture, torch 2.11's allocator still allocates for it.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(stream.device_index, pool)
                    torch._C._cuda_releasePool(stream.device_index, pool)
                # Only a capture that ends takes torch's random numbers out of capture mode.
                with (
                    suppress(RuntimeError),
                    torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
                ):
                    pass
                torch.cuda.set_stream(current)
        return None, None

    def _time(self, run: Callable[[], None], lead_in: bool = False) -> _Timing:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        with collector_paused():
            if lead_in:
                run()  # Keeps the device busy, so that the first launch's latency is not timed.
            start.record()
            began = perf_counter()
            run()
            host = perf_counter() - began
            stop.record()
            torch.cuda.synchronize()
            wall = perf_counter() - began
        return _Timing(*(x / self.calls for x in (start.elapsed_time(stop) / 1e3, host, wall)))


def agree_on_a_method(timers: Mapping[str, CudaTimer], guard: Guard) -> list[str]:
    """Choose the best method that suits every timer. Return the names that did not raise."""
    surveyed = {}
    for name, timer in timers.items():
        with guard(name):
            timer.survey()
            surveyed[name] = timer
    method = EVENTS
    if any(timer.leaves_the_stream for timer in surveyed.values()):
        method = WALL_CLOCK
    elif any(timer.is_short for timer in surveyed.values()):
        method = GRAPH
        for name in list(surveyed):
            timer = surveyed.pop(name)
            with guard(name):
                if method == GRAPH and not timer.capture():
                    method = EVENTS
                surveyed[name] = timer
    for timer in surveyed.values():
        timer.method = method
    return list(surveyed)


@contextmanager
def _syncs_refused() -> Iterator[None]:
    """Make a wait for the device raise before it reaches CUDA, where it would break a capture."""

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError("called a synchronizing CUDA operation")

    with ExitStack() as undo:
        # torch's debug mode sees a wait for a stream, but none for the device or for an event.
        replace(undo, torch._C, "_cuda_synchronize", refuse)
        replace(undo, torch._C, "_accelerator_synchronizeDevice", refuse)
        replace(undo, torch.cuda.Event, "synchronize", refuse)
        undo.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        yield
