"""Follow the infs and NaNs of one call, through its launches and torch's code, to its outputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from workbench.emulator.debugging.events import Events
from workbench.emulator.debugging.in_kernels import InKernels
from workbench.emulator.debugging.in_torch import classes_in, in_torch
from workbench.emulator.debugging.ledger import Ledger
from workbench.emulator.debugging.origins import Origin
from workbench.emulator.debugging.recording import Recorder
from workbench.emulator.debugging.shadows import Shadows
from workbench.emulator.device import launch_runner
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.run import run
from workbench.emulator.findings import Findings
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.state import LaunchState
from workbench.emulator.options import Options
from workbench.triton_support.launch import Launch

Outputs = Mapping[str, tuple[torch.Tensor, torch.Tensor | None]]
"""By name, each tensor and a mask of the elements to ask about, or None for all."""


class Tracer:
    """`inputs` are the call's tensors, by the names that messages use."""

    def __init__(
        self, inputs: Mapping[str, torch.Tensor], recorder: Recorder | None = None
    ) -> None:
        self._ledger, self._shadows, self._recorder = Ledger(), Shadows(inputs), recorder
        self._events = Events(self._ledger)
        self._in_kernels = InKernels(self._events, self._shadows)
        self._in_torch = in_torch(self._ledger, self._shadows)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Any virtual GPU that takes a launch in this block has the tracer run it."""
        token = launch_runner.set(self._run)
        try:
            with self._in_torch:
                yield
        finally:
            launch_runner.reset(token)

    def _run(
        self, launch: Launch, options: Options, memory: Memory, findings: Findings
    ) -> LaunchState:
        self._events.launch += 1
        with torch._C._DisableTorchDispatch():
            if self._recorder:
                self._recorder.record(launch, options)
            function = self._in_kernels.following(prepared(launch.kernel))
            try:
                return run(launch, options, memory, findings, function)
            finally:
                self._ledger.end_launch()

    def written(self, tensors: Mapping[str, torch.Tensor]) -> Outputs:
        """Those of the tensors into which the call has put an inf or a NaN."""
        with torch._C.DisableTorchFunction():
            suspects = {name: x for name, x in tensors.items() if classes_in(x) is not None}
            masks = {name: np.asarray(self._shadows.of(x) > 0) for name, x in suspects.items()}
            return {name: (suspects[name], torch.from_numpy(x)) for name, x in masks.items()}

    def behind(self, number: float) -> torch.Tensor | None:
        """The tensor that a Python float was last taken from, if the float is not finite."""
        return self._in_torch.items.get(str(number))

    def survivors(self) -> Outputs:
        """The same of all the allocations that are still alive."""
        with torch._C.DisableTorchFunction():
            tensors = {f"the tensor at {x.data_ptr():#x}": x for x in self._shadows.tensors()}
        return self.written(tensors)

    def first_nonfinite(self, outputs: Outputs) -> Origin | None:
        found: dict[str, Array] = {}
        with torch._C.DisableTorchFunction():
            for name, (tensor, mask) in outputs.items():
                if keyed := self._in_torch.keyed(tensor, None):
                    keys = np.asarray(keyed.keys if mask is None else keyed.keys * mask.numpy())
                    found |= {name: keys} if keys.any() else {}
        if not found:
            return None
        firsts = {name: self._ledger.first(keys[keys > 0]) for name, keys in found.items()}
        name = max(firsts, key=firsts.__getitem__)
        key = firsts[name][-1]
        index = list(map(int, np.unravel_index(np.argmax(found[name] == key), found[name].shape)))
        return replace(self._ledger.origin(key), output=f"{name}{index or ''}")
