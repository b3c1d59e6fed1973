"""The GPU of `wb.inspect` lists what a launcher launches, and changes none of its tensors.

A launch stays pending until the launcher touches a tensor that it writes. Only then can the later
launches depend on it, so only then is it run.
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
from workbench.tensors import storage_of, tensor_behind, tensors_in, written_by
from workbench.triton_support.errors import UNSUITED, as_compile_error
from workbench.triton_support.launch import Launch, Tuning
from workbench.triton_support.launcher import raise_if_expected
from workbench.triton_support.targets import Target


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


class _RealGpuTensor(BaseException):
    """The launcher has a real GPU's tensor, from a module or a closure, so it must start again.

    It is no `Exception`, so that the launcher does not catch it.
    """


def _is_on_a_real_gpu(tensor: torch.Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.is_cuda


class Tracing(Apart):
    traces = True

    def __init__(self, target: Target, is_meta: bool, *, places_tensors: bool) -> None:
        super().__init__(Options(target, poisons=False))
        self._cuda = FakeCuda(
            target, adopts=True, places_tensors=places_tensors, watcher=self, is_meta=is_meta
        )
        self.launches: list[Launch] = []
        self._pending: list[Launch] = []
        self._made_here = self._cuda.made
        self._originals: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._unwritten: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self._unwritten = weakref.WeakKeyDictionary()
        """For each storage whose values are not known, this says why its kernel was not run."""

    def trace(self, call: Callable[[], object]) -> list[Launch]:
        try:
            with as_compile_error(), self:
                call()
        finally:
            self._restore()
        return self.launches

    def new_cuda(self, poisoning: Poisoning | None) -> FakeCuda:
        return self._cuda

    def tune(self, tuning: Tuning) -> Launch:
        """Take the first configuration that compiles, even if it cannot launch."""
        *others, last = tuning.configs
        for config in others:
            with suppress(*UNSUITED):
                self.submit(launch := tuning.prepare(config))
                return launch
        self.submit(launch := tuning.prepare(last))
        return launch

    def submit(self, launch: Launch, *_: Any, **__: Any) -> None:
        warn_if_imported_for_another_gpu(self.cuda, launch.kernel.module)
        raise_if_expected(launch.kernel)
        self.launches.append(launch)
        self._pending.append(launch)

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None:
        if self._cuda.places_tensors and any(map(_is_on_a_real_gpu, inputs)):
            raise _RealGpuTensor
        name = getattr(function, "__name__", "")
        for tensor in inputs:
            self._keep_gradient(tensor)
        is_view = name in _VIEWS_IF_CONTIGUOUS and inputs[0].is_contiguous()
        used = inputs[1:] if name in _READ_NO_VALUES or is_view else inputs  # The rest are sizes.
        written, storages = written_by(function, inputs, kwargs), _storages(used)
        if any(_depends(storages, _storages(written), launch) for launch in self._pending):
            self.flush()
        if self._unwritten and (reason := self._why_unwritten(_storages(_steering(name, inputs)))):
            raise EmulationError(
                f"The launcher reads, with {name}, a tensor that a kernel may have written, so "
                f"what it launches next is not known: {reason}"
            )
        for storage in storages:  # Save them all, since a batch norm writes without saying so.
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
                self._unwritten.update(dict.fromkeys(_storages(outputs_of(launch)), reason))

    def _restore(self) -> None:
        """Put the caller's tensors and gradients back. Unchanged memory may be read-only."""
        with torch._C.DisableTorchFunction():
            for storage, original in self._originals.items():
                now, before = _bytes(storage), _bytes(original)
                if now.shape == before.shape and not torch.equal(now, before):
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


def trace_launches(
    call: Callable[[], object],
    given: Iterable[object],
    target: Target,
    new_gpu: Callable[..., Tracing] = Tracing,
) -> list[Launch]:
    """Return the compiled launches of `call()`, whose arguments are `given`.

    "cuda" means CPU memory, unless the call uses a tensor that is on a real GPU.
    """
    tensors = tensors_in(given)
    is_meta = any(tensor.is_meta for tensor in tensors)
    if not any(map(_is_on_a_real_gpu, tensors)):
        with suppress(_RealGpuTensor):
            return new_gpu(target, is_meta, places_tensors=True).trace(call)
    return new_gpu(target, is_meta, places_tensors=False).trace(call)


def _depends(
    used: set[torch.UntypedStorage], written: set[torch.UntypedStorage], launch: Launch
) -> bool:
    """Return True if `launch` must run before a torch function that touches these storages."""
    if not launch.kernel.why_it_cannot_run and read(launch.kernel, "ttir").named("tt.int_to_ptr"):
        return True  # It makes pointers from integers, so it may touch any tensor.
    reached = _storages(_tensors(launch))
    return bool(written & reached or (used & reached and used & _storages(outputs_of(launch))))


def _steering(name: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the inputs whose values reach the host, as a number or as a size."""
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


def outputs_of(launch: Launch) -> list[torch.Tensor]:
    return tensors_in(tensor_behind(launch.variables[name]) for name in written_arguments(launch))


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {storage for storage in map(storage_of, tensors) if storage is not None}
