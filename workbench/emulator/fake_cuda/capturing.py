"""Record the GPU's ATen operators in place of running them, and refuse those that would wait.

An operator's meta kernel gives the shapes of its results. They are allocated and poisoned at once,
and each replay copies into them. Views, and operators on the host, run as usual.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.emulator.fake_cuda import generators
from workbench.emulator.fake_cuda.context import active_cuda, required_cuda
from workbench.emulator.fake_cuda.graph_nodes import IN_POOL, Node
from workbench.emulator.fake_cuda.mixing import COMPOSITE, is_composite
from workbench.emulator.fake_cuda.sides import (
    GPU,
    ON_HOST,
    Side,
    mark,
    marked_side,
    memory_of,
    running_side,
)
from workbench.emulator.fake_cuda.streams import Capture, current_capture
from workbench.emulator.memory import unwritten
from workbench.tensors import tensors_in

_Tensor: Any = torch.Tensor
_MOVES = (_Tensor.to, _Tensor.cuda, _Tensor.cpu, _Tensor.type, _Tensor.type_as)
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.asarray)
_READ_BY_THE_HOST = (_Tensor.tolist, _Tensor.numpy, _Tensor.__repr__)
_ALLOCATORS = ("empty", "new_empty")
_WAITING = frozenset(
    """_local_scalar_dense equal allclose nonzero masked_select bincount _unique _unique2 unique_dim
    unique_consecutive _linalg_check_errors _linalg_svd _linalg_eigh linalg_eig""".split()  # noqa: SIM905
)
"""On a card the host reads a value, or the size of a result, for each of these."""
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def check_call(
    capture: Capture,
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: list[Side],
    result: Side,
) -> None:
    """Refuse the torch functions that cross between the sides where no ATen operator shows it."""
    if func in _READ_BY_THE_HOST and inputs[0] == "device":
        _check_copy(capture, "host", False)
    if func in _MOVES or func in _CONVERSIONS or func is _Tensor.new_tensor:
        given = args[func is _Tensor.new_tensor :][:1] or [kwargs.get("data")]
        source = required_cuda().side_of(given[0]) if torch.is_tensor(given[0]) else "host"
        is_async = kwargs.get("non_blocking") or any(x is True for x in args[1:])
        if source in ON_HOST and result == "device":
            _check_copy(capture, source, is_async)
        elif source == "device" and result in ON_HOST:  # torch pins the result if it need not wait.
            _check_copy(capture, "pinned" if is_async else "host", is_async)


def _check_copy(capture: Capture, host: Side | None, is_async: object) -> None:
    if host != "pinned":
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
            "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
            "pin_memory=True."
        )
    if not is_async:
        capture.refuse("A blocking copy", "Pass non_blocking=True.")


def for_gpu(func: Any) -> Any:
    """The CPU's `one_hot` reads its input to check it, and CUDA's does not."""
    return _one_hot if func is torch.nn.functional.one_hot else func


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    classes = int(input.max()) + 1 if num_classes == -1 else num_classes
    return input.new_zeros(*input.shape, classes).scatter_(-1, input[..., None], 1)


class Recording(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep torch from importing Dynamo for this mode, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled function stays compiled, and its launches are recorded."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass comes back with its inner tensors.
        operands = tensors_in((*args, *kwargs.values()))
        with torch._C.DisableTorchFunction():
            capture = current_capture() if active_cuda() else None
            if capture is None or not isinstance(func, torch._ops.OpOverload):
                return func(*args, **kwargs)
            if func is torch.ops.aten.lift_fresh.default or not _is_gpus(func, operands, kwargs):
                return _on_host(func, args, kwargs)
            if func.namespace == "aten" and not is_composite(func):
                return _record(capture, func, args, kwargs, operands)
        with self:  # Record what it is made of.
            key = COMPOSITE if is_composite(func) else torch._C.DispatchKey.CPU
            return func._op_dk(key, *args, **kwargs)


def _is_gpus(func: Any, operands: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    sides, running = {marked_side(x) for x in operands}, running_side()
    if any(x.is_meta for x in operands) or str(kwargs.get("device")) == "meta":
        return False
    if "device" in sides or running in ON_HOST:
        return "device" in sides
    if running == "device" and sides == {"pinned"}:  # This is the copy of a move.
        return not func.is_view
    if not operands:
        return running == "device" and func.namespace == "aten"
    return "unknown" in sides or (running == "device" and None in sides)


def _on_host(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside a function on GPU tensors, torch makes CPU tensors of Python's numbers and lists."""
    result = func(*args, **kwargs)
    for tensor in tensors_in([result]) if running_side() == "device" else ():
        if marked_side(tensor) is None and tensor.numel():
            mark(tensor, "host")
    return result


def _record(
    capture: Capture,
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    operands: list[torch.Tensor],
) -> Any:
    name = func.overloadpacket.__name__
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return func(*args, **kwargs)
    if name.startswith(_ALLOCATORS):
        return _in_pool(capture, func(*args, **kwargs))
    _check_operator(capture, func, name, args, kwargs)

    stand_ins, shapes = _shapes(func, args, kwargs, operands)
    given = {id(stand_ins[id(x)]): x for x in operands}
    memories = {memory_of(x) for x in stand_ins.values()}
    if any(id(x) not in given and memory_of(x) in memories for x in tensors_in([shapes])):
        return func(*args, **kwargs)  # It is a view, though its schema does not say so.
    for tensor in operands:
        if tensor.shape != (shape := stand_ins[id(tensor)].shape):  # It is an empty `out=`.
            _in_pool(capture, tensor.resize_(shape))

    def allocated(like: torch.Tensor) -> torch.Tensor:
        if id(like) in given:
            return given[id(like)]
        return _in_pool(capture, torch.empty_strided(like.shape, like.stride(), dtype=like.dtype))

    def kept(tensor: torch.Tensor) -> torch.Tensor:
        """A CPU scalar becomes an argument of the kernel, so its value is fixed now."""
        side = marked_side(tensor)
        if side == "host" or (side == "pinned" and not tensor.ndim and "copy" not in name):
            capture.pool.append((tensor := tensor.clone()).untyped_storage())
        return tensor

    result = tree_map_only(torch.Tensor, allocated, shapes)
    call = tree_map_only(torch.Tensor, kept, (args, kwargs))
    capture.add(Node(name, partial(_replay, func), *call, tree_leaves(result)))
    return result


def _replay(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Any]) -> None:
    if not tensors_in(args) and "device" in kwargs:
        kwargs["device"] = GPU
    for output, value in zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True):
        # The CPU leaves out or empties a result that it has no use for, where CUDA has one.
        is_given = torch.is_tensor(output) and torch.is_tensor(value) and value.numel()
        if is_given and memory_of(output) is not memory_of(value):
            output.copy_(value)


def _shapes(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]
) -> tuple[dict[int, torch.Tensor], Any]:
    """Run an operator on stand-ins. Return the stand-in for each operand's id, and the result."""

    def run(device: str) -> tuple[dict[int, torch.Tensor], Any]:
        others = {id(x): _stand_in(x, device) for x in operands}
        values, options = tree_map_only(torch.Tensor, lambda x: others[id(x)], (args, kwargs))
        if "device" in options:
            options["device"] = torch.device(device)
        return others, func(*values, **options)

    if not func.__name__.startswith("_embedding_bag"):  # The CPU gives its results other shapes.
        with suppress(Exception):  # It has no meta kernel, or the CPU's will say what is wrong.
            return run("meta")
    with generators.fork_rng():
        return run("cpu")


def _stand_in(x: torch.Tensor, device: str) -> torch.Tensor:
    """An index may not have been computed yet, and 0 is always in range."""
    if device == "meta":
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    return x.clone() if x.is_floating_point() else torch.zeros_like(x)


def _in_pool(capture: Capture, tensor: torch.Tensor) -> torch.Tensor:
    if required_cuda().poisoning and tensor.untyped_storage().nbytes():
        unwritten.fill(tensor)
    mark(tensor, "pinned" if running_side() in ON_HOST else "device")
    setattr(tensor.untyped_storage(), IN_POOL, True)
    capture.pool.append(tensor.untyped_storage())
    return tensor


def _check_operator(
    capture: Capture, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        capture.refuse("Reading a GPU tensor's value" if name == "_local_scalar_dense" else name)
    if name.startswith("masked_fill") and _is_on_gpu(args[2]):
        capture.refuse("masked_fill with a GPU tensor as its value", "Use torch.where.")
    if name == "copy_":
        for side in {marked_side(args[0]), marked_side(args[1])}.intersection(ON_HOST):
            _check_copy(capture, side, any(args[2:]))
    if name in _INDEXING:
        indices, values = tensors_in(args[1]), args[2:3]
        masks = [x for x in indices if x.dtype in (torch.bool, torch.uint8) and _is_on_gpu(x)]
        is_fill = values and not _is_on_gpu(values[0]) and not any(args[3:4])
        if is_fill and len(masks) == len(indices) == 1:
            return  # `x[mask] = 0` is a `masked_fill_`.
        if masks:
            capture.refuse("Indexing with a boolean mask", "Use torch.where or masked_fill.")
        if not all(map(_is_on_gpu, (args[0], *indices, *values))):
            _check_copy(capture, "host", False)


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and marked_side(value) not in ON_HOST
