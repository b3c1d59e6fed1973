"""Call a launcher to learn what it launches, and leave the caller's tensors as they were.

Kernels are put off, and run only once the launcher touches what they write: only then
can what it launches next depend on them.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from workbench.emulator.findings import EmulationError
from workbench.emulator.stand_in import StandIn, standing_in
from workbench.emulator.stand_in.libraries import warn_if_imported_for_another_gpu
from workbench.tensors import storage_of, tensor_behind, tensors_in
from workbench.triton_support.launch import Launch
from workbench.triton_support.routing import Route, routed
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
_IN_PLACE = {f"__i{name}__" for name in _names("add sub mul truediv floordiv mod pow and or xor")}
_IN_PLACE.add("__setitem__")


def rehearse(call: Callable[[], object], given: Iterable[object], target: Target) -> list[Launch]:
    """The launches of `call()`, compiled. `given` are its arguments."""
    rehearsal = _Rehearsal(target, any(tensor.is_meta for tensor in tensors_in(given)))
    try:
        with routed(Route(target, rehearsal.submit)), standing_in(rehearsal.stand_in):
            call()
    finally:
        rehearsal.restore()
    return rehearsal.launches


class _Rehearsal:
    def __init__(self, target: Target, is_meta: bool) -> None:
        has_gpu = torch._C._has_cuda and torch._C._cuda_getDeviceCount() > 0
        self.stand_in = StandIn(
            target, adopts=True, places_tensors=not has_gpu, watcher=self, is_meta=is_meta
        )
        self.launches: list[Launch] = []
        self._put_off: list[Launch] = []
        self._made_here = self.stand_in.made
        self._originals: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._unwritten: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self._unwritten = weakref.WeakKeyDictionary()  # With the reason why no kernel wrote it.

    def submit(self, launch: Launch) -> None:
        warn_if_imported_for_another_gpu(self.stand_in, launch.kernel.module)
        _ = launch.compiled  # An autotuner learns here whether its configuration compiles.
        self.launches.append(launch)
        self._put_off.append(launch)

    def before(self, function: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        for tensor in inputs:
            self._keep_gradient(tensor)
        is_view = name in _VIEWS_IF_CONTIGUOUS and inputs[0].is_contiguous()
        read = inputs[1:] if name in _READ_NO_VALUES or is_view else inputs  # The rest are sizes.
        written, storages = _written(function, inputs, kwargs), _storages(read)
        if any(_depends(storages, _storages(written), launch) for launch in self._put_off):
            self.catch_up()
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

    def catch_up(self) -> None:
        from workbench.emulator.executor.memory import Memory
        from workbench.emulator.executor.run import run

        while self._put_off:
            launch = self._put_off.pop(0)
            storages = _storages(_tensors(launch))
            reason = self._why_unwritten(storages)
            if reason is None:
                try:
                    run(launch, memory=Memory(self._keep))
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
    if "tt.int_to_ptr" in launch.compiled.asm.get("ttir", ""):  # It may reach any tensor.
        return True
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
    """Those whose values reach the host, as a number or as a size."""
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
    from workbench.emulator.executor.run import written_arguments

    return tensors_in(tensor_behind(launch.variables[name]) for name in written_arguments(launch))


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {storage for storage in map(storage_of, tensors) if storage is not None}
