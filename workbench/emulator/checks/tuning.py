"""Run an autotuned kernel again, as its tuner would, and see whether the answer stands."""

from collections.abc import Callable, Iterator

import torch

from workbench.emulator.checks.resources import obstacles
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.memory import Memory
from workbench.emulator.executor.run import run, written_arguments
from workbench.emulator.executor.state import LaunchState
from workbench.emulator.findings import Finding
from workbench.emulator.operations.dot import is_tf32
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch
from workbench.triton_support.routing import rules_out
from workbench.triton_support.targets import CompileError

Snapshot = dict[torch.UntypedStorage, torch.UntypedStorage]
_ROUNDINGS = ("arith.truncf", "tt.fp_to_fp", "arith.addf", "tt.atomic_rmw", "tt.dot")
_EPSILONS = {"f16": 2**-10, "bf16": 2**-7, "f8E4M3FN": 2**-3, "f8E5M2": 2**-2}


class Trials:
    """Keeps what a launch overwrites, if it is to be run again."""

    def __init__(self, launch: Launch, all_configs: bool, sample: int | None) -> None:
        self._launch, self._sample = launch, sample
        self._all_configs = all_configs and sample is None and launch.tuning is not None
        self._suspects = _updated_in_place(launch)
        self._before: Snapshot = {}
        self.memory = Memory(self._keep) if self._suspects or self._all_configs else Memory()

    def _keep(self, storage: torch.UntypedStorage) -> None:
        self._before[storage] = storage.clone()

    def findings(self) -> Iterator[Finding]:
        """After the launch. It leaves the memory as that did."""
        if not self._before:
            return
        with torch._C.DisableTorchFunction():
            after = {storage: storage.clone() for storage in self._before}
        try:
            yield from self._repeat(after) if self._suspects else ()
            yield from self._try_others(after) if self._all_configs else ()
        finally:
            _restore(after)

    def _repeat(self, after: Snapshot) -> Iterator[Finding]:
        tuning = self._launch.tuning
        assert tuning is not None
        tensors = _tensors(self._launch)
        protected = {
            tensors[name].untyped_storage() for name in tensors if name in (tuning.protected or ())
        }
        _restore({storage: x for storage, x in self._before.items() if storage in protected})
        tuning.launch(tuning.config, lambda again: run(again, self._sample))
        for name in sorted(self._suspects):
            if where := self._difference(tensors[name], after, self._drifts(tensors[name], after)):
                message = (
                    f"a second run changes {name}{where}, and tuning runs it many times; pass "
                    f"restore_value=[{name!r}] or reset_to_zero to triton.autotune"
                )
                yield self._finding("autotune_in_place", name, message)

    def _try_others(self, after: Snapshot) -> Iterator[Finding]:
        tuning, tensors = self._launch.tuning, _tensors(self._launch)
        assert tuning is not None
        for config in tuning.others:
            states: list[LaunchState] = []
            _restore(self._before)
            _launch_if_possible(self._launch, config, lambda again: states.append(run(again)))  # noqa: B023
            for state in states:
                yield from state.findings
                for name in sorted(written_arguments(self._launch) & tensors.keys()):
                    if where := self._difference(tensors[name], after):
                        message = f"({config}) in place of ({tuning.config}) changes {name}{where}"
                        yield self._finding("config_mismatch", name, message)

    def _drifts(self, tensor: torch.Tensor, after: Snapshot) -> bool:
        """Whether the second run has moved it about as far as the first, however little that is."""
        with torch._C.DisableTorchFunction():
            if tensor.untyped_storage() not in after:
                return False
            before, once = (_as_it_was(tensor, each).double() for each in (self._before, after))
            steps = once - before, tensor.detach().double() - once
            first, second = (step.nan_to_num(0, 0, 0).abs().sum() for step in steps)
            return bool(2 * second > first > 0)

    def _difference(self, tensor: torch.Tensor, after: Snapshot, exact: bool = False) -> str | None:
        """Where `tensor` is now not as it was after the launch, beyond the order of its sums."""
        with torch._C.DisableTorchFunction():
            if tensor.untyped_storage() not in after:
                return None
            first, second = _as_it_was(tensor, after), tensor.detach()
            if tensor.is_floating_point():
                relative = max(self._epsilon(), 256 * (2**-52 if tensor.itemsize == 8 else 2**-23))
                relative *= not exact
                first, second = first.double(), second.double()
                finite = first[first.isfinite()]
                typical = float(finite.square().mean().sqrt()) if len(finite) else 0.0
                differs = ~torch.isclose(
                    second, first, relative, relative * typical, equal_nan=True
                )
            else:
                differs = first != second
            if not differs.any():
                return None
            index = tuple(differs.nonzero()[0].tolist())
            return f"{list(index)} from {first[index].item():.8g} to {second[index].item():.8g}"

    def _epsilon(self) -> float:
        """Twice that of the narrowest float that the kernel rounds to."""
        operations = prepared(self._launch.kernel).operations
        rounded = {op.result_types[0].element for op in operations if op.name in _ROUNDINGS}
        if any(map(is_tf32, operations)):
            rounded.add("f16")  # TF32 has as many fraction bits.
        return 2 * max((_EPSILONS.get(element, 0.0) for element in rounded), default=0.0)

    def _finding(self, kind: str, name: str, message: str) -> Finding:
        place = [each for each, _ in self._launch.parameters].index(name)
        sites = prepared(self._launch.kernel).sites.values()
        site = next(x for x in sites if x.writes and (x.roots is None or place in x.roots))
        return Finding(kind, self._launch.kernel.name, *site.op.place, name, message)


def _launch_if_possible(launch: Launch, config: object, submit: Callable[[Launch], object]) -> None:
    assert launch.tuning is not None
    try:
        launch.tuning.launch(config, lambda again: obstacles(again) or submit(again))
    except CompileError as error:
        if not rules_out(error):
            raise


def _tensors(launch: Launch) -> dict[str, torch.Tensor]:
    found = {name: tensor_behind(value) for name, value in launch.variables.items()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _updated_in_place(launch: Launch) -> set[str]:
    """The arguments that a tuner's trials write, do not put back, and may read."""
    if launch.tuning is None or launch.tuning.protected is None:
        return set()
    names, tensors = [name for name, _ in launch.parameters], _tensors(launch)
    roots = [site.roots for site in prepared(launch.kernel).sites.values() if site.reads]
    read = [name for i, name in enumerate(names) if any(x is None or i in x for x in roots)]

    def storages(chosen: list[str]) -> set[torch.UntypedStorage]:
        return {tensors[name].untyped_storage() for name in chosen if name in tensors}

    exposed = storages(read) - storages(launch.tuning.protected)
    return {name for name in written_arguments(launch) if storages([name]) & exposed}


def _as_it_was(tensor: torch.Tensor, snapshot: Snapshot) -> torch.Tensor:
    storage = snapshot[tensor.untyped_storage()]
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _restore(snapshot: Snapshot) -> None:
    with torch._C.DisableTorchFunction():
        for storage, contents in snapshot.items():
            storage.copy_(contents)
