"""What a card refuses besides an operator on mixed devices, each with torch's own error."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.testing._comparison import TensorLikePair

from workbench.emulator.fake_cuda.context import FakeCuda, required_cuda, torch_is_asking, wrap
from workbench.emulator.fake_cuda.generators import GpuGenerator
from workbench.emulator.fake_cuda.sides import Side, are_mixed, device_name

_Tensor: Any = torch.Tensor
_NEED_A_CPU_TENSOR: dict[object, tuple[int, type[Exception], str]] = {
    **dict.fromkeys(
        (_Tensor.numpy, _Tensor.__array__),
        (
            0,
            TypeError,
            "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the tensor "
            "to host memory first.",
        ),
    ),
    _Tensor.pin_memory: (
        0,
        RuntimeError,
        "cannot pin a tensor on cuda:0: only dense CPU tensors can be pinned",
    ),
    torch._pack_padded_sequence: (
        1,
        RuntimeError,
        "'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:0 Long tensor",
    ),
    **dict.fromkeys(
        (torch.tensor_split, _Tensor.tensor_split),
        (
            1,
            RuntimeError,
            "tensor_split expected tensor_indices_or_sections to be on cpu, but it's on cuda:0",
        ),
    ),
}
"""For each function, the position of that tensor among its inputs, and the error."""


def check_call(
    cuda: FakeCuda, func: Any, kwargs: dict[str, Any], inputs: list[Side], result: Side
) -> None:
    """`inputs` are the sides of a torch function's tensors, and `result` is its result's."""
    if func in _NEED_A_CPU_TENSOR:
        position, error, message = _NEED_A_CPU_TENSOR[func]
        if inputs[position : position + 1] == ["device"] and not kwargs.get("force"):
            raise error(message)
    if func == _Tensor.grad.__set__ and are_mixed(inputs):
        owner, gradient = map(_device_type, inputs)
        raise RuntimeError(
            f"attempting to assign a gradient with device type '{gradient}' to a tensor with "
            f"device type '{owner}'. Please ensure that the gradient and the tensor are on the "
            "same device"
        )
    if (generator := kwargs.get("generator")) is not None:
        _check_generator(generator, result)
    uses_cuda = result in ("device", "pinned") or "device" in inputs
    if uses_cuda and getattr(func, "__name__", "") != "__get__":
        cuda.require_own_process()


def _check_generator(generator: torch.Generator, result: Side) -> None:
    if torch_is_asking():  # It makes a CPU generator for a GPU tensor.
        return
    side: Side = "device" if isinstance(generator, GpuGenerator) else "host"
    if are_mixed((side, result)):
        raise RuntimeError(
            f"Expected a '{_device_type(result)}' device type for generator but found "
            f"'{_device_type(side)}'"
        )


def _device_type(side: Side) -> str:
    return "cuda" if side == "device" else "cpu"


def patch(undo: ExitStack) -> None:
    """`torch.testing.assert_close` compares devices itself, and it is told the true ones."""
    wrap(undo, TensorLikePair, "_compare_attributes", _compare_attributes)
    wrap(undo, TensorLikePair, "_equalize_attributes", _equalize_attributes)


def _compare_attributes(usual: Callable[..., None], pair: Any, *tensors: torch.Tensor) -> None:
    usual(pair, *tensors)
    cuda = required_cuda()
    if cuda.refuses and pair.check_device and are_mixed(sides := [*map(cuda.side_of, tensors)]):
        devices = " != ".join(map(device_name, sides))
        pair._fail(AssertionError, f"The values for attribute 'device' do not match: {devices}.")


def _equalize_attributes(usual: Callable[..., Any], pair: Any, *tensors: torch.Tensor) -> Any:
    is_mixed = are_mixed(map(required_cuda().side_of, tensors))
    return usual(pair, *(tensor.cpu() if is_mixed else tensor for tensor in tensors))
