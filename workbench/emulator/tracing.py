"""The GPU of `wb.inspect`, which learns what a launcher launches and changes none of its tensors.

Launches stay pending, and are run only once the launcher touches what they write: only then can
what it launches next depend on them.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from workbench.emulator.checks.unwritten import Poisoning
from workbench.emulator.device import Apart
from workbench.emulator.executor.run import written_arguments
from workbench.emulator.fake_cuda import FakeCuda
from workbench.emulator.fake_cuda.libraries import warn_if_imported_for_another_gpu
from workbench.emulator.findings import EmulationError
from workbench.emulator.ir.stages import read
from workbench.emulator.memory.regions import Memory
from workbench.emulator.options import Options
from workbench.tensors import storage_of, tensor_behind, tensors_in
from workbench.triton_support.launch import Launch, Tuning
from workbench.triton_support.targets import CompileError, Target


def _names(words: str) -> set[str]:
    return set(words.split())


_READ_NO_VALUES = _names(
    "__get__ view view_as as_strided t transpose permute movedim squeeze unsqueeze expand "
    "expand_as detach unbind split chunk narrow storage_offset is_floating_point requires_grad_ "
    "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"
)
_VIEWS_IF_CONTIGUOUS = _names("contiguous reshape reshape_as flatten")
_STEER_THE_HOST = _names(
    "item tolist numpy __array__ __bool__ __int__ __float__ __index__ __contains__ equal allclose "
    "is_nonzero nonzero argwhere unique unique_consecutive bincount masked_select repeat_interleave"
)
_TAKE_SIZES = _names(
    "__getitem__ view reshape expand repeat narrow split empty zeros ones full arange rand randn "
    "new_empty new_zeros new_ones new_full"
)
_IN_PLACE = {f"__i{name}__" for name in _names("add sub mul truediv floordiv mod pow and or xor")}
_IN_PLACE.add("__setitem__")


def trace_launches(
    call: Callable[[], object], given: Iterable[object], target: Target
) -> list[Launch]:
    """Return the launches of `call()`, compiled. `given` are its arguments."""
    gpu = _Tracing(target, any(tensor.is_meta for tensor in tensors_in(given)))
    try:
        with gpu:
            call()
    finally:
        gpu.restore()
    return gpu.launches


class _Tracing(Apart):
    traces = True

    def __init__(self, target: Target, is_meta: bool) -> None:
        super().__init__(Options(target, poisons=False))
        has_gpu = torch._C._has_cuda and torch._C._cuda_getDeviceCount() > 0
        self._cuda = FakeCuda(
            target, adopts=True, places_tensors=not has_gpu, watcher=self, is_meta=is_meta
        )
        self.launches: list[Launch] = []
        self._pending: list[Launch] = []
        self._made_here = self._cuda.made
        self._originals: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._unwritten: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self._unwritten = weakref.WeakKeyDictionary()  # With the reason why no kernel wrote it.

    def new_cuda(self, poisoning: Poisoning | None) -> FakeCuda:
        return self._cuda

    def tune(self, tuning: Tuning) -> Launch:
        """Take the first configuration that compiles, even if it cannot launch."""
        *others, last = tuning.configs
        for config in others:
            try:
                self.submit(launch := tuning.prepare(config))
                return launch
            except CompileError as error:
                if not tuning.rules_out(error):
                    raise
        self.submit(launch := tuning.prepare(last))
        return launch

    def submit(self, launch: Launch, *_: Any, **__: Any) -> None:
        warn_if_imported_for_another_gpu(self.cuda, launch.kernel.module)
        _ = launch.compiled  # An autotuner learns here whether its configuration compiles.
        self.launches.append(launch)
        self._pending.append(launch)

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        for tensor in inputs:
            self._keep_gradient(tensor)
        is_view = name in _VIEWS_IF_CONTIGUOUS and inputs[0].is_contiguous()
        used = inputs[1:] if name in _READ_NO_VALUES or is_view else inputs  # The rest are sizes.
        written, storages = _written(function, inputs, kwargs), _storages(used)
        if any(_depends(storages, _storages(written), launch) for launch in self._pending):
            self.flush()
        if self._unwritten and (reason := self._why_unwritten(_storages(_steering(name, inputs)))):
            raise EmulationError(
                f"The launcher reads, with {name}, a tensor that a kernel may have written, so "
                f"what it launches next is not known: {reason}"
            )
        for storage in storages:  # Not only `written`: a norm updates its statistics unannounced.
            self._keep(storage)
        self._spread(inputs, written)

    def after(self, inputs: list[torch.Tensor], new: list[torch.Tensor]) -> None:
        self._spread(inputs, new)

    def flush(self) -> None:
        while self._pending:
            launch = self._pending.pop(0)
            storages = _storages(_tensors(launch))
            reason = self._why_unwritten(storages)
            if reason is None:
                try:
                    self.execute(launch, Memory(self._keep))
                except (EmulationError, ValueError) as error:
                    reason = f"{launch.kernel.name} cannot be run. {error}"
            if reason is not None:
                self._unwritten.update(dict.fromkeys(_storages(_outputs(launch)), reason))

    def restore(self) -> None:
        with torch._C.DisableTorchFunction():
            for storage, original in self._originals.items():
                now, before = _bytes(storage), _bytes(original)
                if now.shape == before.shape and not torch.equal(
                    now, before
                ):  # It may be read-only.
                    now.copy_(before)
            for tensor, gradient in self._gradients.values():
                tensor.grad = gradient

    def _keep(self, storage: torch.UntypedStorage) -> None:
        is_new = storage not in self._originals and storage not in self._made_here
        if is_new and storage.device.type != "meta":
            with suppress(RuntimeError):  # A wrapper's storage has no memory.
                if storage.data_ptr():
                    self._originals[storage] = storage.clone()

    def _keep_gradient(self, tensor: torch.Tensor) -> None:
        is_callers = (
            tensor.is_leaf and tensor.requires_grad and storage_of(tensor) not in self._made_here
        )
        if is_callers and id(tensor) not in self._gradients:
            self._gradients[id(tensor)] = tensor, tensor.grad
            tensor.grad = None if tensor.grad is None else tensor.grad.clone()

    def _why_unwritten(self, storages: set[torch.UntypedStorage]) -> str | None:
        return next((self._unwritten[each] for each in storages if each in self._unwritten), None)

    def _spread(self, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        if self._unwritten and (reason := self._why_unwritten(_storages(inputs))):
            self._unwritten.update(dict.fromkeys(_storages(results), reason))


def _depends(
    used: set[torch.UntypedStorage], written: set[torch.UntypedStorage], launch: Launch
) -> bool:
    """Whether a torch function must come after `launch`."""
    if not launch.kernel.is_gluon and read(launch.kernel, "ttir").named("tt.int_to_ptr"):
        return True  # It may reach any tensor.
    reached = _storages(_tensors(launch))
    return bool(written & reached or (used & reached and used & _storages(_outputs(launch))))


def _written(
    function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]
) -> list[torch.Tensor]:
    name = getattr(function, "__name__", "").partition(".")[0]
    if (
        name in _IN_PLACE
        or (name.endswith("_") and not name.endswith("__"))
        or kwargs.get("inplace")
    ):
        return inputs if name.startswith(("_foreach", "_fused")) else inputs[:1]
    return tensors_in([kwargs.get("out")])


def _steering(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose values reach the host, as a number or as a size."""
    by_mask = name == "__getitem__" and any(x.dtype == torch.bool for x in inputs[1:])
    if by_mask or name in _STEER_THE_HOST or (name == "where" and len(inputs) == 1):
        return inputs
    if name in _TAKE_SIZES:
        sizes = inputs[1:] if hasattr(torch.Tensor, name) else inputs
        return [x for x in sizes if x.numel() == 1 and not x.is_floating_point()]
    return []


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _tensors(launch: Launch) -> list[torch.Tensor]:
    return tensors_in(map(tensor_behind, launch.variables.values()))


def _outputs(launch: Launch) -> list[torch.Tensor]:
    return tensors_in(tensor_behind(launch.variables[name]) for name in written_arguments(launch))


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {storage for storage in map(storage_of, tensors) if storage is not None}
