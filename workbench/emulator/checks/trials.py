"""Run a launch again, as a card or an autotuner might, and see whether its result stands."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.emulator.checks.differences import Output, Rounding, difference, outputs_of
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.findings import Finding, Findings
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.snapshots import Snapshot
from workbench.emulator.options import Options
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch

Run = Callable[[Launch, Options, Memory], Findings]


class Trials:
    """The trials of one launch. Its first run must use `memory`, which keeps what it overwrites.

    `before_hooks` holds the arguments as they were before any configuration's `pre_hook`.
    """

    def __init__(
        self,
        launch: Launch,
        configs: Sequence[Any],
        before_hooks: Snapshot,
        options: Options,
        run: Run,
    ) -> None:
        self._launch, self._configs, self._run = launch, configs, run
        self._options = options
        self._kernel, self._last = prepared(launch.kernel), launch
        self._tries_order = options.alternative is None and self._kernel.order_matters
        self._before_hooks, self._before, self._after = before_hooks, Snapshot(), Snapshot()
        self._exposed = self._read_and_unprotected()
        self._is_needed = self._may_update_in_place() or configs or self._tries_order
        self.memory = Memory(snapshots=[self._before] if self._is_needed else [])

    def findings(self, compares: bool) -> Findings:
        """Run the trials, and leave the memory as the first run did.

        A sample of a launch has no whole result, so it `compares` nothing.
        """
        found = Findings()
        if not self._is_needed:
            return found
        self._options = replace(self._options, counts=False)
        self._after, after_hooks = self._before.renewed(), self._before_hooks.renewed()
        with torch._C.DisableTorchFunction():
            outputs = list(outputs_of(self._launch, self.memory))
        try:
            found += self._repeat([x for x in outputs if self._is_exposed(x)])
            scratch = self._launch.tuning.scratch if self._launch.tuning else ()
            outputs = [x for x in outputs if compares and x.name not in scratch]
            found += self._shuffle(outputs) if self._tries_order else ()
            # What depends on the order differs between configurations too.
            free = {x.argument for x in found if x.kind == "order_dependent"}
            for config in self._configs:
                found += self._try(config, [x for x in outputs if x.name not in free])
        finally:
            self._after.restore()
            after_hooks.restore()
        return found

    def _read_and_unprotected(self) -> set[torch.UntypedStorage | None]:
        """What a tuner's trials may read and do not put back. None stands for any address."""
        if self._launch.tuning is None or self._launch.tuning.protected is None:
            return set()
        reads = [site for site in self._kernel.sites.values() if site.reads]
        storages = self._storages(lambda position, _: any(x.may_reach(position) for x in reads))
        by_address = {None} if any(site.roots is None for site in reads) else set()
        return storages - self._protected() | by_address

    def _may_update_in_place(self) -> bool:
        writes = [site for site in self._kernel.sites.values() if site.writes]
        if not self._exposed or any(site.roots is None for site in writes):
            return bool(self._exposed)
        written = self._storages(lambda position, _: any(x.may_reach(position) for x in writes))
        return not self._exposed.isdisjoint(written)

    def _is_exposed(self, output: Output) -> bool:
        return (
            None if output.position is None else output.tensor.untyped_storage()
        ) in self._exposed

    def _protected(self) -> set[torch.UntypedStorage]:
        names = (self._launch.tuning and self._launch.tuning.protected) or ()
        return self._storages(lambda _, name: name in names)

    def _storages(self, chooses: Callable[[int, str], bool]) -> set[torch.UntypedStorage]:
        named = enumerate(self._launch.parameters)
        tensors = [tensor_behind(value) for i, (name, value) in named if chooses(i, name)]
        return {tensor.untyped_storage() for tensor in tensors if tensor is not None}

    def _repeat(self, suspects: list[Output]) -> Iterator[Finding]:
        """An autotuner runs a kernel many times, and puts back only what it was told to."""
        if not (suspects and (tuning := self._launch.tuning)):
            return
        self._before.restore(self._protected())
        self._run(tuning.prepare(self._launch.config), self._options, self._memory())
        for output in suspects:
            # An update that is as small as a rounding still adds up.
            rounding = None if self._drifts(output) else Rounding.of(output, [self._launch])
            if where := self._difference(output, self._after, rounding):
                message = (
                    f"a second run changes {output.name}{where}, and tuning runs it many times; "
                    f"pass restore_value=[{output.name!r}] or reset_to_zero to triton.autotune"
                )
                yield self._finding("autotune_in_place", output, message)

    def _drifts(self, output: Output) -> bool:
        """Whether the second run has moved a tensor about as far as the first."""
        moved = np.zeros(2)
        pairs = (each.pairs(output.tensor) for each in (self._before, self._after))
        with torch._C.DisableTorchFunction():
            for before, once in zip(*pairs, strict=True):
                states = torch.stack([x.double() for x in (before.then, once.then, once.now)])
                moved += states.diff(dim=0).nan_to_num(0, 0, 0).abs().reshape(2, -1).sum(1).numpy()
        return bool(2 * moved[1] > moved[0] > 0)

    def _shuffle(self, outputs: list[Output]) -> Iterator[Finding]:
        yield from self._again(self._launch.config, shuffles=True)
        for output, where, _ in self._differences(outputs, self._after):
            what = "another order of programs, atomics or reduced elements"
            yield self._finding("order_dependent", output, f"{what} changes {output.name}{where}")

    def _try(self, config: Any, outputs: list[Output]) -> Iterator[Finding]:
        for finding in self._again(config):
            yield replace(finding, message=f"with ({config}), {finding.message}")
        if not any(self._differences(outputs, self._after)):
            return
        # Tiles of two sizes may go to different tensor cores, so compare without their losses.
        self._again(self._launch.config, models_adders=False)
        first = self._after.renewed()
        self._again(config, models_adders=False)
        for output, where, is_sure in self._differences(outputs, first):
            message = f"({config}) in place of ({self._launch.config}) changes {output.name}{where}"
            message += (
                ". If it holds partial results, waive config_mismatch, or use wb.assert_matches"
                if is_sure
                else ", as a long sum may"
            )
            yield self._finding("config_mismatch", output, message, "" if is_sure else "warning")

    def _again(self, config: Any, **changes: Any) -> Findings:
        """Undo the launch and run it again."""
        self._before.restore()
        self._before_hooks.restore()
        tuning = self._launch.tuning
        self._last = tuning.prepare(config) if tuning else self._launch
        return self._run(self._last, replace(self._options, **changes), self._memory())

    def _memory(self) -> Memory:
        """A trial may write what the first run did not."""
        return Memory(snapshots=[self._before, self._after])

    def _differences(
        self, outputs: list[Output], earlier: Snapshot
    ) -> Iterator[tuple[Output, str, bool]]:
        """Yield each output that has changed, where, and whether no long sum can explain it."""
        for output in (x for x in outputs if self._difference(x, earlier, None)):
            rounding = Rounding.of(output, [self._launch, self._last])
            if where := self._difference(output, earlier, rounding):
                with torch._C.DisableTorchFunction():
                    widest = rounding.for_long_sums(output, self._launch)
                sure = self._difference(output, earlier, widest)
                yield output, sure or where, sure is not None

    def _difference(
        self, output: Output, earlier: Snapshot, rounding: Rounding | None
    ) -> str | None:
        with torch._C.DisableTorchFunction():
            found = (difference(pair, rounding) for pair in earlier.pairs(output.tensor))
            return next(filter(None, found), None)

    def _finding(self, kind: str, output: Output, message: str, severity: str = "") -> Finding:
        """It is located at the kernel's first write to the output."""
        location = output.writers(self._kernel)[0].op.location
        return Finding(kind, self._launch.kernel.name, *location, output.name, message, 1, severity)
