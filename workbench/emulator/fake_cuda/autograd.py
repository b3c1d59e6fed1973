"""Keep backward passes under the fake CUDA, and put each gradient on the side of its tensor.

Autograd makes gradients in C++, where our modes do not see them. They are marked where they come
out to Python.

A custom function's gradients take the sides that its `forward` saw. Its `apply` cannot be patched
to learn them: that is C++, and libraries bind it when they are imported. But `apply` always makes a
node and then looks `forward` up on the class, and both of those steps can be patched.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, FunctionMeta

from workbench.emulator.fake_cuda import self_check
from workbench.emulator.fake_cuda.context import required_cuda, wrap
from workbench.emulator.fake_cuda.custom_operators import under
from workbench.emulator.fake_cuda.placement import Placement, torch_modes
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
_new_node: ContextVar[Any] = ContextVar("new_node", default=None)
"""The node of the custom function whose `forward` is about to be called."""


def patch(undo: ExitStack) -> None:
    wrap(undo, torch.autograd, "_engine_run_backward", _run_backward)
    wrap(undo, BackwardCFunction, "__init__", _make_node)
    wrap(undo, FunctionMeta, "__getattribute__", _look_up)
    wrap(undo, BackwardCFunction, "apply", _custom_backward)
    wrap(undo, BackwardCFunction, "apply_jvp", _custom_jvp)
    if torch.__version__ >= "2.13" or hasattr(BackwardCFunction, "apply_boxed"):  # 2.11 has none.
        wrap(undo, BackwardCFunction, "apply_boxed", _boxed_backward)


def _run_backward(
    usual: Callable[..., Any], outputs: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    """torch leaves our modes while they handle `backward`, so enter them again."""
    cuda = required_cuda()
    self_check.require_gradients_on_the_gpu(cuda.target)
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


def _make_node(usual: Callable[[Any], None], node: Any) -> None:
    usual(node)
    _new_node.set(node)


def _look_up(usual: Callable[[type, str], Any], function: type, name: str) -> Any:
    """Only `apply` gets our `forward`. Others, such as Dynamo's guards, must find the user's."""
    found = usual(function, name)
    if name != "forward" or (node := _new_node.get()) is None:
        return found
    _new_node.set(None)
    return partial(_custom_forward, found, node)


def _custom_forward(forward: Callable[..., Any], node: Any, *args: Any) -> Any:
    with under(Placement(required_cuda())):  # It may be the autograd of a custom operator.
        result = forward(*args)
    # A function that has a `setup_context` is not given its node here.
    inputs = args[1:] if args and args[0] is node else args
    setattr(node, _SIDES, (_sides(inputs), _sides(_as_tuple(result))))
    return result


def _custom_jvp(usual: Callable[..., Any], node: Any, *tangents: Any) -> Any:
    inputs, _ = getattr(node, _SIDES, ((), ()))
    return usual(node, *_on_sides(tangents, inputs))


def _custom_backward(usual: Callable[..., Any], node: Any, *gradients: Any) -> Any:
    return _checked(node, usual(node, *_placed(node, gradients)))


def _boxed_backward(usual: Callable[..., Any], node: Any, gradients: list[Any]) -> Any:
    """The list must stay the only holder of the gradients, so that `backward` can free them."""
    gradients[:] = _placed(node, tuple(gradients))
    return _checked(node, usual(node, gradients))


def _placed(node: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    # In case it is `_run_backward` that torch passes by.
    self_check.require_gradients_on_the_gpu(required_cuda().target)
    _, outputs = getattr(node, _SIDES, ((), ()))
    return _on_sides(gradients, outputs)


def _checked(node: Any, results: Any) -> Any:
    inputs, _ = getattr(node, _SIDES, ((), ()))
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
