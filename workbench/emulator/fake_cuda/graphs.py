"""CUDA graphs. A capture records operators and launches, and each replay runs and checks them."""

import dataclasses
import itertools
import warnings
import weakref
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.emulator.fake_cuda import streams
from workbench.emulator.fake_cuda.capturing import Recording
from workbench.emulator.fake_cuda.context import active_cuda, caller, required_cuda
from workbench.emulator.fake_cuda.graph_nodes import Node
from workbench.emulator.findings import EmulationError
from workbench.triton_support.device import current_device
from workbench.triton_support.launch import Launch

_make_graphed_callables: Any = torch.cuda.make_graphed_callables
_pool_numbers = itertools.count(1)
_tuned: set[Hashable] = set()
"""The autotuned kernels, with their keys, that a card would have tuned by now."""


class _Pool(list[torch.UntypedStorage]):
    """It lives as long as a graph that shares it. Nothing in it is reused."""


_pools: weakref.WeakValueDictionary[tuple[int, int], _Pool] = weakref.WeakValueDictionary()


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._capture: streams.Capture | None = None
        self._handle = 0, 0
        self._open: ExitStack | None = None

    def capture_begin(
        self,
        pool: tuple[int, int] | None = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,
    ) -> None:
        cuda, stream = required_cuda(), streams.current_stream()
        if self._capture:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        if stream is streams.DEFAULT_STREAM:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. (However, after capture, "
                "it's ok to replay them on the default stream.)"
            )
        if streams.open_capture.get():
            raise RuntimeError("A capture is already under way; end it before you begin another.")
        self._handle = pool or graph_pool_handle()
        self._capture = streams.Capture(stream, _pools.setdefault(self._handle, _Pool()))
        self._capture.clocks[stream] = Counter()
        self._open = opened = ExitStack()
        if not cuda.adopts:  # `wb.inspect` lists each launch once, so it runs a capture as it is.
            cuda.undo.callback(opened.close)
            opened.callback(streams.open_capture.reset, streams.open_capture.set(self._capture))
            opened.enter_context(Recording())  # type: ignore[no-untyped-call]

    def capture_end(self) -> None:
        if self._open is None or self._capture is None:
            raise RuntimeError("Called CUDAGraph::capture_end without a preceding capture_begin.")
        if streams.current_stream() is not self._capture.origin:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._open.close()
        capture, self._capture, self._open = self._capture, None, None
        if capture.failure:
            error = torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )
            error.add_note(
                f"{capture.failure} waits for the GPU, which a CUDA graph cannot record."
            )
            raise error
        if not capture.is_joined:
            error = torch.AcceleratorError("CUDA error: capturing stream has unjoined work")
            error.add_note("The stream that began the capture must wait for each that joined it.")
            raise error
        if not capture.nodes and not required_cuda().adopts:
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=2,
            )
        self._capture = capture

    def replay(self) -> None:
        nodes = self._captured("replay").nodes
        if active_cuda() is None:
            raise EmulationError("The graph was captured on an emulated GPU; replay it on one.")
        if streams.current_capture():
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        for node in nodes:
            node.require_memory()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for node in nodes:
                node.replay()

    def reset(self) -> None:
        if self._open:
            self._open.close()
        self._capture = self._open = None

    def pool(self) -> tuple[int, int]:
        self._captured("pool")
        return self._handle

    instantiate = register_generator_state = enable_debug_mode = streams.nothing

    def _captured(self, method: str) -> streams.Capture:
        if self._capture is None or self._open:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )
        return self._capture


class graph:
    default_capture_stream = streams.Stream()

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: tuple[int, int] | None = None,
        stream: streams.Stream | None = None,
        *_args: Any,
        **_kwargs: Any,
    ) -> None:
        self.cuda_graph, self._pool = cuda_graph, pool
        self.capture_stream = stream or self.default_capture_stream

    def __enter__(self) -> None:
        streams.synchronize()
        with ExitStack() as stack:
            stack.enter_context(self.capture_stream)
            self.cuda_graph.capture_begin(self._pool)
            stack.callback(self.cuda_graph.capture_end)
            self._stack = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


class _WarmingUpOnZeros(TorchFunctionMode):
    """torch warms a backward pass up on unwritten gradients, which is no fault of the kernels."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.empty_like and caller()[0] == "torch.cuda.graphs":
            func = torch.zeros_like
        return func(*args, **kwargs or {})


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch's own function does the work, on our graphs."""
    with _WarmingUpOnZeros():
        options = num_warmup_iters, allow_unused_input, pool or graph_pool_handle()
        return _make_graphed_callables(callables, sample_args, *options, *args, **kwargs)


def captures(launch: Launch) -> bool:
    """Record a launch and return True, if its stream is capturing."""
    capture = streams.current_capture()
    if launch.tuning and launch.tuning.key:
        key = launch.kernel.module, launch.kernel.name, launch.tuning.key
        if capture and key not in _tuned:
            what = f"The first autotuning of {launch.kernel.name} for this key"
            capture.refuse(what, "Launch it once before the capture.")
        _tuned.add(key)
    if capture is None:
        return False
    with launch.announced():
        bare = Launch(launch.kernel, {}, launch.grid, config=launch.config)
    capture.add(Node(launch.kernel.name, lambda given: _launch(bare, given), launch.arguments))
    return True


def _launch(bare: Launch, arguments: dict[str, Any]) -> None:
    device: Any = current_device.get()
    if bare.target is not device.target:
        raise EmulationError(f"The graph was captured for {bare.target.name}; replay it there.")
    device.run_checked(dataclasses.replace(bare, arguments=arguments))


ANSWERS: dict[str, Any] = {
    "CUDAGraph": CUDAGraph,
    "graph": graph,
    "graph_pool_handle": graph_pool_handle,
    "make_graphed_callables": make_graphed_callables,
    "is_current_stream_capturing": lambda: streams.current_stream().is_capturing(),
}
