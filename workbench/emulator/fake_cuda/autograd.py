"""Keep backward passes under the fake CUDA, and put each gradient on the side of its tensor.

Autograd makes gradients in C++, where our modes do not see them. They are marked where they come
out to Python.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction

from workbench.emulator.fake_cuda.context import required_cuda, wrap
from workbench.emulator.fake_cuda.placement import torch_modes
from workbench.emulator.fake_cuda.sides import (
    Side,
    are_mixed,
    device_name,
    mark,
    marked_side,
    moved,
)
from workbench.tensors import tensors_in

_SIDES = "_workbench_sides"
"""This attribute of a custom function's node holds the sides of its inputs and of its outputs."""


def patch(undo: ExitStack) -> None:
    if torch.__version__ >= "2.14.dev0":  # Its `Function.apply` is C++, which passes our patch by.
        raise RuntimeError(
            f"The emulated GPU cannot follow the backward passes of torch {torch.__version__}; "
            "install 'torch<2.14'."
        )
    wrap(undo, torch.autograd, "_engine_run_backward", _run_backward)
    # `Function.apply` calls this one, even where a library has bound it before the block.
    wrap(undo, _SingleLevelFunction, "apply", _custom_forward)
    wrap(undo, BackwardCFunction, "apply", _custom_backward)


def _run_backward(
    usual: Callable[..., Any], outputs: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    """torch leaves our modes while they handle `backward`, so enter them again."""
    cuda = required_cuda()
    if cuda.watcher:
        cuda.watcher.flush()
    _check_gradients("", gradients, _sides(outputs))
    with torch_modes(cuda):
        results = usual(outputs, gradients, *args, **kwargs)
    if kwargs.get("accumulate_grad") and not cuda.adopts:
        _mark_accumulated(outputs)
    return results and _on_sides(results, _sides(args[2]))  # `grad` returns those of its inputs.


def _mark_accumulated(outputs: Iterable[Any]) -> None:
    """The gradients of the GPU's leaves take up its memory, even if nothing has asked for them."""
    with torch._C.DisableTorchFunction():
        nodes = [x.grad_fn for x in tensors_in(outputs) if x.grad_fn]
        seen = set(nodes)
        while nodes:
            leaf: Any = getattr(node := nodes.pop(), "variable", None)
            is_ours = isinstance(leaf, torch.Tensor) and marked_side(leaf) == "device"
            if is_ours and leaf.grad is not None and marked_side(leaf.grad) is None:
                mark(leaf.grad, "device")
            earlier = {each for each, _ in node.next_functions if each} - seen
            seen |= earlier
            nodes += earlier


def _custom_forward(usual: Callable[..., Any], function: type, *args: Any, **kwargs: Any) -> Any:
    result = usual(function, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        for node in {x.grad_fn for x in tensors_in([result])}:
            if isinstance(node, BackwardCFunction) and not hasattr(node, _SIDES):
                setattr(node, _SIDES, (_sides(args), _sides(_as_tuple(result))))
    return result


def _custom_backward(usual: Callable[..., Any], node: Any, *gradients: Any) -> Any:
    inputs, outputs = getattr(node, _SIDES, ((), ()))
    results = usual(node, *_on_sides(gradients, outputs))
    if watcher := required_cuda().watcher:
        watcher.flush()
    _check_gradients(f"Function {type(node).__name__} returned an ", _as_tuple(results), inputs)
    return results


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _sides(values: Iterable[Any]) -> list[Side]:
    cuda = required_cuda()
    sides = (cuda.side_of(x) if isinstance(x, torch.Tensor) else "unknown" for x in values)
    return ["host" if side == "pinned" else side for side in sides]


def _on_sides(gradients: tuple[Any, ...], sides: Iterable[Side]) -> tuple[Any, ...]:
    if required_cuda().adopts:  # They count as the GPU's anyway, and some may be the caller's.
        return gradients
    known = {index: side for index, side in enumerate(sides) if side != "unknown"}
    return tuple(
        moved(x, known[index]) if index in known and isinstance(x, torch.Tensor) else x
        for index, x in enumerate(gradients)
    )


def _check_gradients(source: str, gradients: tuple[Any, ...], sides: Iterable[Side]) -> None:
    """Autograd moves a scalar gradient to its tensor's device, and refuses any other."""
    for index, (expected, got) in enumerate(zip(sides, _sides(gradients), strict=False)):
        if required_cuda().refuses and are_mixed((expected, got)) and gradients[index].ndim:
            raise RuntimeError(
                f"{source}invalid gradient at index {index} - expected device "
                f"{device_name(expected)} but got {device_name(got)}"
            )
