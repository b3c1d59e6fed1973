"""Run each torch function in CPU memory, and mark the side that its results would be on.

A result is on the device that the call names, or else on the GPU if an operand is.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.emulator.fake_cuda import (
    autocast,
    capturing,
    custom_operators,
    devices,
    refusals,
    scalars,
    streams,
)
from workbench.emulator.fake_cuda.context import FakeCuda, active_cuda
from workbench.emulator.fake_cuda.mixing import DeviceCheck, takes_either_side
from workbench.emulator.fake_cuda.sides import (
    Side,
    are_mixed,
    mark,
    marked_side,
    memory_of,
    moved,
    running_on,
    side_of_result,
)
from workbench.tensors import tensors_in

_Tensor: Any = torch.Tensor
_METADATA = {
    *(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
    *(_Tensor.size, _Tensor.stride, _Tensor.numel, _Tensor.dim, _Tensor.data_ptr, _Tensor.__len__),
    *(_Tensor.is_contiguous, _Tensor.element_size, _Tensor.untyped_storage, _Tensor.__hash__),
}
_RESIZES = {_Tensor.resize_, _Tensor.resize_as_}
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.asarray)
_RETURN_CPU_LENGTHS = (torch._pack_padded_sequence, torch._pad_packed_sequence)


class Placement(TorchFunctionMode):
    def __init__(self, cuda: FakeCuda) -> None:
        super().__init__()
        self.cuda = cuda

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        cuda, kwargs = self.cuda, kwargs or {}
        if func in _METADATA or active_cuda() is not cuda:
            return func(*args, **kwargs)
        if func in devices.QUERIES:
            return devices.answer(cuda, func, *args, **kwargs)

        inputs = tensors_in((*args, *kwargs.values()))
        if cuda.watcher:
            cuda.watcher.before(func, inputs, kwargs)
        if cuda.places_tensors:
            result, side = self._place(func, args, dict(kwargs), inputs)
            if func in _RESIZES or "out" in kwargs:  # Its size is counted again.
                for tensor in tensors_in([result]):
                    if marked_side(tensor) == "device":
                        mark(tensor, "device")
        else:
            result, side = func(*args, **kwargs), "unknown"
        if outputs := _with_inner_tensors(tensors_in([result])):
            old = [memory_of(tensor) for tensor in _with_inner_tensors(inputs)]
            new = [x for x in outputs if not any(memory_of(x) is storage for storage in old)]
            for tensor in new:
                # Autograd may have given a leaf the memory of a gradient from the other side.
                if marked_side(tensor) is None or func == _Tensor.grad.__get__:
                    mark(tensor, side)
            if cuda.adopts:
                cuda.made.update(x for x in map(memory_of, new) if x is not None)
            if cuda.watcher:
                cuda.watcher.after(inputs, new)
        return result

    def _place(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> tuple[Any, Side]:
        """Call `func` in CPU memory. Return its result, and the side of that."""
        cuda = self.cuda
        if func is torch.device or func is torch._C._nn._parse_to:
            return devices.parsed(cuda, func, args, kwargs), "unknown"
        sides = [cuda.side_of(tensor, remember=True) for tensor in inputs]
        called, args, named = devices.in_cpu_memory(cuda, func, args, kwargs, inputs)
        side = named or side_of_result(sides if _follows_its_inputs(func, args) else ())
        if cuda.refuses:
            refusals.check_call(cuda, func, kwargs, sides, side)
        if capture := streams.current_capture():
            capturing.check_call(capture, func, args, kwargs, sides, side)
            func = capturing.for_gpu(func)
        if func is _Tensor.type and len(args) == 1 and not kwargs:
            return devices.type_name(args[0], side), side
        if func is _Tensor.register_hook and side != "unknown" and not cuda.adopts:
            return func(args[0], lambda x: args[1](x if x is None else moved(x, side))), side

        with cuda.inside_torch(), running_on(side):
            if named:
                return self._on_named_side(called, args, kwargs, inputs, named), side
            if side != "device":
                return func(*args, **kwargs), side
            if func is _Tensor.numpy and kwargs.get("force"):  # From a GPU, this is a copy.
                return func(*args, **kwargs).copy(), side
            args = autocast.widened(func, args, kwargs)
            func = scalars.for_gpu(func, args, kwargs)
            if cuda.refuses and are_mixed(sides) and not takes_either_side(func):
                return self._on_both_sides(func, args, kwargs, inputs, sides)
            return custom_operators.call(func, self, args, kwargs), side

    def _on_named_side(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        side: Side,
    ) -> Any:
        """A move between the sides must copy, though to torch it is one from the CPU to the CPU."""
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or side == "unknown":
            return result
        if torch.nn.parameter.is_lazy(result):  # It has no values yet, and cannot be cloned.
            mark(result, side)
            return result
        shared = [self.cuda.side_of(x) for x in inputs if memory_of(x) is memory_of(result)]
        if func in _CONVERSIONS[1:] and not inputs:  # It may share the memory of a NumPy array.
            shared = ["host"]
        must_copy = any(was != side and (side != "host" or was == "device") for was in shared)
        return result.clone() if must_copy else result

    def _on_both_sides(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        sides: list[Side],
    ) -> tuple[Any, Side]:
        with DeviceCheck(inputs, sides) as check:
            result = custom_operators.call(func, self, args, kwargs)
        for tensor in tensors_in([result]):
            if marked_side(tensor) is None and (side := check.side_of(tensor)) != "unknown":
                mark(tensor, side)
        if func in _RETURN_CPU_LENGTHS:
            mark(result[1], "host")
        is_method = getattr(_Tensor, getattr(func, "__name__", ""), None) is func
        return result, side_of_result(sides[:1] if is_method else sides)


@contextmanager
def torch_modes(cuda: FakeCuda) -> Iterator[None]:
    with ExitStack() as modes:
        if cuda.poisoning:
            modes.enter_context(cuda.poisoning)
        modes.enter_context(Placement(cuda))
        yield


def _follows_its_inputs(func: Any, args: tuple[Any, ...]) -> bool:
    """A factory reads most tensors as numbers: `torch.arange(n)` is on the CPU wherever `n` is."""
    if func in _CONVERSIONS:
        return not args or isinstance(args[0], torch.Tensor)
    is_factory = func in devices.FACTORIES
    return not is_factory or func.__name__.startswith(("sparse", "nested", "vander"))


def _with_inner_tensors(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A subclass that wraps other tensors makes them where no mode sees it."""
    plain = _Tensor.__torch_dispatch__
    wrappers = [x for x in tensors if type(x).__torch_dispatch__ is not plain]
    return tensors + [inner for x in wrappers for inner in tensors_in(vars(x).values())]
