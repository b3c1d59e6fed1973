"""Refuse an operator whose tensors are on both sides, with the words that torch uses on a card.

Only a torch function that is given both GPU and CPU tensors comes here. It is followed down to its
ATen operators, which is where torch itself compares devices. By then a tensor that served as a
size or a number has been read, and `view_as` has become `view`, so few exceptions are left.
"""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.emulator.fake_cuda.devices import FACTORIES, type_name
from workbench.emulator.fake_cuda.sides import (
    ON_HOST,
    Side,
    are_mixed,
    device_name,
    memory_of,
    side_of_result,
)
from workbench.tensors import tensors_in

_TAKE_EITHER_SIDE = frozenset(
    """copy copy_ _foreach_copy _foreach_copy_ module_load __set__ backward grad
    resize_as resize_as_ is_same_size is_set_to _has_compatible_shallow_copy_type bernoulli_
    ctc_loss _nested_view_from_buffer _nested_view_from_jagged""".split()  # noqa: SIM905
)
"""These functions and operators move their arguments themselves, or read only their shapes."""

_READ_BY_THE_HOST = ("lengths", "batch_sizes", "scalars")
_WORK_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd", "_amp_foreach_")
_SAME_DEVICE = "Expected all tensors to be on the same device, but "
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def takes_either_side(func: Any) -> bool:
    return getattr(func, "__name__", "") in _TAKE_EITHER_SIDE or func in FACTORIES


class _Operand(NamedTuple):
    name: str
    tensor: torch.Tensor
    side: Side
    is_written: bool
    position: int | None
    """Its index, if the argument is a list of tensors."""


class DeviceCheck(TorchDispatchMode):
    """This mode checks the operators of one torch function, and learns their results' sides."""

    supports_higher_order_operators = True

    def __init__(self, inputs: list[torch.Tensor], sides: list[Side]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sides = dict(zip(map(memory_of, inputs), sides, strict=True))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep torch from importing Dynamo for this mode, which takes seconds."""
        return False

    def side_of(self, tensor: torch.Tensor) -> Side:
        return self._sides.get(memory_of(tensor), "unknown")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or takes_either_side(func.overloadpacket):
            return func(*args, **kwargs)
        if is_composite(func):  # Inference mode hands these over whole.
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)

        operands = self._operands(func, args, kwargs)
        groups = _by_position(operands) if func.__name__.startswith(_WORK_ON_LISTS) else [operands]
        sides = [_common_side(func, group) for group in groups]
        result = func(*args, **kwargs)
        if kwargs.get("device") is None:  # A device that torch names here is always the CPU.
            for index, tensor in enumerate(tensors_in([result])):
                self._sides.setdefault(memory_of(tensor), sides[index % len(sides)])
        return result

    def _operands(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_Operand]:
        operands = []
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            for position, tensor in enumerate(tensors_in([value])):
                place = None if tensor is value else position
                operands += [
                    _Operand(argument.name, tensor, self.side_of(tensor), is_written, place)
                ]
        return operands


def is_composite(func: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(func.name(), COMPOSITE) and not has_kernel(func.name(), "CPU")


def _by_position(operands: list[_Operand]) -> list[list[_Operand]]:
    """A `_foreach_` operator is one operator for each position in its lists."""
    return [
        [x._replace(position=None) for x in operands if x.position in (None, position)]
        for position in sorted({x.position or 0 for x in operands})
    ]


def _common_side(func: Any, operands: list[_Operand]) -> Side:
    """Return the side on which an operator runs, or raise if its operands disagree."""
    deciding = [x for x in operands if not _may_be_anywhere(func, x)]
    if are_mixed(x.side for x in deciding):
        error = RuntimeError(_complaint(func, [x for x in deciding if x.side != "unknown"]))
        error.add_note("Move the CPU tensor, or its module, with .cuda().")
        raise error
    return side_of_result(x.side for x in deciding or operands) if operands else "unknown"


def _may_be_anywhere(func: Any, operand: _Operand) -> bool:
    name, tensor, side, is_written, position = operand
    if name in _READ_BY_THE_HOST or not tensor.numel():
        return True
    if name == "indices" and position is not None:  # Indexing moves CPU indices to the GPU.
        return side in ON_HOST
    is_scalar = tensor.ndim == 0 and not is_written and position is None
    is_fetched = name in ("value", "values") and not func.__name__.startswith("masked_fill")
    return is_scalar and (side in ON_HOST or is_fetched)


def _complaint(func: Any, operands: list[_Operand]) -> str:
    first = operands[0]
    other = next(x for x in operands if are_mixed((first.side, x.side)))
    if other.name == "indices" and other.position is not None:
        return "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
    if func is torch.ops.aten.convolution.default:
        given, wanted = (type_name(x.tensor, x.side) for x in (first, other))
        return f"Input type ({given}) and {other.name} type ({wanted}) should be the same"
    if torch.Tag.pointwise in func.tags:
        return f"{_SAME_DEVICE}found at least two devices, cuda:0 and cpu!"
    return (
        f"{_SAME_DEVICE}got {other.name} is on {device_name(other.side)}, different from other "
        f"tensors on {device_name(first.side)} (when checking argument in method "
        f"wrapper_CUDA_{func.overloadpacket.__name__})"
    )
