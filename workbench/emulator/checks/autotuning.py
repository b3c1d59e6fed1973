"""Run an autotuned kernel again, as its tuner would, and see whether the answer stands."""

from collections.abc import Callable, Iterable, Iterator

import torch

from workbench.emulator.checks.resources import obstacles
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.run import arguments_that, written_arguments
from workbench.emulator.findings import Finding, Findings
from workbench.emulator.ir.values import NARROW
from workbench.emulator.memory.regions import Memory
from workbench.emulator.operations.dot import is_tf32
from workbench.emulator.options import Options
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch

Snapshot = dict[torch.UntypedStorage, torch.UntypedStorage]
_ROUNDINGS = ("arith.truncf", "tt.fp_to_fp", "arith.addf", "tt.atomic_rmw", "tt.dot")


class Trials:
    """Keeps what a launch overwrites, if it is to be run again."""

    def __init__(self, launch: Launch, options: Options, run: Callable[[Launch], Findings]) -> None:
        self._launch, self._run = launch, run
        self._all_configs = options.configs == "all" and launch.tuning is not None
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
        self._run(tuning.prepare(tuning.config))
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
            _restore(self._before)
            if (other := tuning.prepare_if_valid(config)) is None or obstacles(other):
                continue
            yield from self._run(other)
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
        operations = prepared(self._launch.kernel).module.operations
        rounded = {op.result_types[0].element for op in operations if op.name in _ROUNDINGS}
        if any(map(is_tf32, operations)):
            rounded.add("f16")  # TF32 has as many fraction bits.
        return 2 * max(
            (2.0 ** -NARROW[x].mantissa_bits for x in rounded & NARROW.keys()), default=0.0
        )

    def _finding(self, kind: str, name: str, message: str) -> Finding:
        position = [each for each, _ in self._launch.parameters].index(name)
        sites = prepared(self._launch.kernel).sites.values()
        site = next(x for x in sites if x.writes and x.may_reach(position))
        return Finding(kind, self._launch.kernel.name, *site.op.location, name, message)


def _tensors(launch: Launch) -> dict[str, torch.Tensor]:
    found = {name: tensor_behind(value) for name, value in launch.variables.items()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _updated_in_place(launch: Launch) -> set[str]:
    """The arguments that a tuner's trials write, do not put back, and may read."""
    if launch.tuning is None or launch.tuning.protected is None:
        return set()
    tensors, read = _tensors(launch), arguments_that(launch, lambda site: site.reads)

    def storages(chosen: Iterable[str]) -> set[torch.UntypedStorage]:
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
