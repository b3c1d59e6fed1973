"""Run a launch again, as a card or an autotuner might, and see whether its result stands."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.emulator.checks.differences import Rounding, difference
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.run import arguments_that, written_arguments
from workbench.emulator.findings import Finding, Findings
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.snapshots import Snapshot
from workbench.emulator.options import Options
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch

Run = Callable[[Launch, Options, Memory], Findings]


class Trials:
    """The trials of one launch. Its first run must use `memory`, which keeps what it overwrites."""

    def __init__(self, launch: Launch, configs: Sequence[Any], options: Options, run: Run) -> None:
        self._launch, self._configs, self._options, self._run = launch, configs, options, run
        self._tensors = _tensors(launch)
        self._suspects = _updated_in_place(launch)
        self._tries_order = options.alternative is None and prepared(launch.kernel).order_matters
        self._before, self._after = Snapshot(), Snapshot()
        self._last = launch
        self._is_needed = self._suspects or configs or self._tries_order
        self.memory = Memory(snapshots=[self._before] if self._is_needed else [])

    def findings(self, compares: bool) -> Findings:
        """Run the trials, and leave the memory as the first run did.

        A sample of a launch has no whole result, so it `compares` nothing.
        """
        found = Findings()
        if not self._is_needed:
            return found
        self._after = self._before.renewed()
        try:
            found += self._repeat() if self._suspects else ()
            compared = written_arguments(self._launch) if compares else set()
            found += self._shuffle(compared) if self._tries_order else ()
            # What depends on the order differs between configurations too.
            compared -= {x.argument for x in found if x.kind == "order_dependent"}
            for config in self._configs:
                found += self._try(config, compared)
        finally:
            self._after.restore()
        return found

    def _repeat(self) -> Iterator[Finding]:
        """An autotuner runs a kernel many times, and puts back only what it was told to."""
        tuning = self._launch.tuning
        assert tuning is not None
        self._before.restore(_storages(self._tensors, tuning.protected or ()))
        self._run(tuning.prepare(self._launch.config), self._options, self._memory())
        rounding = Rounding.of([self._launch])
        for name in sorted(self._suspects):
            # An update that is as small as a rounding still adds up.
            if where := self._difference(
                name, self._after, None if self._drifts(name) else rounding
            ):
                message = (
                    f"a second run changes {name}{where}, and tuning runs it many times; pass "
                    f"restore_value=[{name!r}] or reset_to_zero to triton.autotune"
                )
                yield self._finding("autotune_in_place", name, message)

    def _drifts(self, name: str) -> bool:
        """Whether the second run has moved a tensor about as far as the first."""
        moved = np.zeros(2)
        pairs = (each.pairs(self._tensors[name]) for each in (self._before, self._after))
        with torch._C.DisableTorchFunction():
            for before, once in zip(*pairs, strict=True):
                states = torch.stack([x.double() for x in (before.then, once.then, once.now)])
                moved += states.diff(dim=0).nan_to_num(0, 0, 0).abs().reshape(2, -1).sum(1).numpy()
        return bool(2 * moved[1] > moved[0] > 0)

    def _shuffle(self, compared: set[str]) -> Iterator[Finding]:
        yield from self._again(self._launch.config, shuffles=True)
        rounding = Rounding.of([self._launch])
        for name in sorted(compared):
            if where := self._difference(name, self._after, rounding):
                message = (
                    f"another order of programs, atomics or reduced elements changes {name}{where}"
                )
                yield self._finding("order_dependent", name, message)

    def _try(self, config: Any, compared: set[str]) -> Iterator[Finding]:
        for finding in self._again(config):
            yield replace(finding, message=f"with ({config}), {finding.message}")
        rounding = Rounding.of([self._launch, self._last])
        if not any(self._difference(name, self._after, rounding) for name in compared):
            return
        # Tiles of two sizes may go to different tensor cores, so compare without their losses.
        self._again(self._launch.config, models_adders=False)
        first = self._after.renewed()
        self._again(config, models_adders=False)
        for name in sorted(compared):
            if where := self._difference(name, first, rounding):
                message = f"({config}) in place of ({self._launch.config}) changes {name}{where}"
                yield self._finding("config_mismatch", name, message)

    def _again(self, config: Any, **changes: Any) -> Findings:
        """Undo the launch and run it again."""
        self._before.restore()
        tuning = self._launch.tuning
        self._last = tuning.prepare(config) if tuning else self._launch
        return self._run(self._last, replace(self._options, **changes), self._memory())

    def _memory(self) -> Memory:
        """A trial may write what the first run did not."""
        return Memory(snapshots=[self._before, self._after])

    def _difference(self, name: str, earlier: Snapshot, rounding: Rounding | None) -> str | None:
        pairs = earlier.pairs(self._tensors[name]) if name in self._tensors else ()
        with torch._C.DisableTorchFunction():
            return next(filter(None, (difference(pair, rounding) for pair in pairs)), None)

    def _finding(self, kind: str, name: str, message: str) -> Finding:
        """It is located at the kernel's first write to the argument."""
        position = [each for each, _ in self._launch.parameters].index(name)
        sites = prepared(self._launch.kernel).sites.values()
        site = next(x for x in sites if x.writes and x.may_reach(position))
        return Finding(kind, self._launch.kernel.name, *site.op.location, name, message)


def _tensors(launch: Launch) -> dict[str, torch.Tensor]:
    found = {name: tensor_behind(value) for name, value in launch.variables.items()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _storages(tensors: dict[str, torch.Tensor], names: Iterable[str]) -> set[torch.UntypedStorage]:
    return {tensors[name].untyped_storage() for name in names if name in tensors}


def _updated_in_place(launch: Launch) -> set[str]:
    """The arguments that a tuner's trials write, do not put back, and may read."""
    if launch.tuning is None or launch.tuning.protected is None:
        return set()
    tensors, read = _tensors(launch), arguments_that(launch, lambda site: site.reads)
    exposed = _storages(tensors, read) - _storages(tensors, launch.tuning.protected)
    return {name for name in written_arguments(launch) if _storages(tensors, [name]) & exposed}
