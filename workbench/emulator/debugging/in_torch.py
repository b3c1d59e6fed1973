"""Follow infs and NaNs through torch's operators, between launches and after them.

Views, copies, casts and pointwise operators are followed element by element. Of any other operator,
each element of the result is taken to use all the elements of its operands.
"""

import math
import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench import poison
from workbench.emulator.debugging.ledger import (
    INF,
    MINUS_INF,
    NAN,
    Fresh,
    Keyed,
    Ledger,
    is_fault,
    passed_on,
)
from workbench.emulator.debugging.origins import Origin
from workbench.emulator.debugging.shadows import Shadows
from workbench.emulator.ir.values import Array
from workbench.emulator.operations.taint_rules import worst
from workbench.tensors import storage_of, tensors_in

_COPIES = ("copy_", "copy", "_to_copy", "to", "clone", "contiguous")
_OVERWRITE = ("copy_", "fill_", "zero_")
_COMPUTE_NOTHING = ("empty", "new_empty", "set_", "resize_")
_NOT_THE_USER = ("torch.", "workbench.emulator.", "workbench.experiment.", "workbench.debugging.")
_ONE = np.zeros((), np.int64)


def classes_in(tensor: torch.Tensor) -> Array | None:
    """Each element's class, or None if all are finite or the tensor holds no plain floats."""
    storage = storage_of(tensor) if tensor.layout is torch.strided else None
    if storage is None or storage.device.type != "cpu" or tensor.is_nested:
        return None
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not (is_plain and tensor.is_floating_point()) or str(tensor.dtype).endswith("_x2"):
        return None
    values = tensor.detach().float() if tensor.itemsize == 1 else tensor.detach()
    if tensor._is_zerotensor() or values.isfinite().all():
        return None
    tests = {NAN: values.isnan(), INF: values.isposinf(), MINUS_INF: values.isneginf()}
    return np.asarray(sum(np.int8(kind) * found.numpy() for kind, found in tests.items()))


class InTorch(TorchDispatchMode):
    supports_higher_order_operators = True
    skips_dynamo = False  # Skipping it imports it, which takes seconds.

    def __init__(self, ledger: Ledger, shadows: Shadows) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ledger, self._shadows = ledger, shadows
        self.items: dict[str, torch.Tensor] = {}
        """For "nan", "inf" and "-inf", the tensor whose `item` was last that."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return cls.skips_dynamo

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.compile` would run its function eagerly.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        with torch._C.DisableTorchFunction():
            if not hasattr(func, "_schema") or func.is_view or name.startswith(_COMPUTE_NOTHING):
                return func(*args, **kwargs)
            given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
            written = [x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
            targets = tensors_in(given.get(x.name) for x in written)
            unread = [x.name for x in written if x.is_out or name in _OVERWRITE]
            operands = tensors_in(x for key, x in given.items() if key not in unread)
            early = {id(x): self.keyed(x, name) for x in operands if any(x is y for y in targets)}
            result = func(*args, **kwargs)
            if isinstance(result, float) and operands and not math.isfinite(result):
                self.items[str(result)] = operands[0]

            old = set(map(storage_of, tensors_in(given.values())))
            for tensor in (
                *targets,
                *(x for x in tensors_in([result]) if storage_of(x) not in old),
            ):
                if (classes := classes_in(tensor)) is not None:
                    keyed = [
                        early[id(x)] if id(x) in early else self.keyed(x, name) for x in operands
                    ]
                    in_place = [x is tensor for x in operands]
                    self._follow(func, name, given, tensor, classes, keyed, in_place)
        return result

    def _follow(
        self,
        func: Any,
        name: str,
        given: dict[str, Any],
        tensor: torch.Tensor,
        classes: Array,
        keyed: list[Keyed | None],
        in_place: list[bool],
    ) -> None:
        is_pointwise = torch.Tag.pointwise in func.tags or name in _COPIES
        stated = {str(x) for x in given.values() if isinstance(x, float)}

        def rule(keys: list[Array | None]) -> Any:
            pairs = zip(keys, in_place, strict=True)
            return worst([x if x is None or is_pointwise or own else x.max() for x, own in pairs])

        def make(fresh: Fresh) -> Array:
            if is_constant := str(fresh.value) in stated:
                kind, deed = "constant", f"torch's {name} uses the constant {fresh.value}"
            else:
                dtype = str(tensor.dtype).removeprefix("torch.")
                kind, deed = "torch", f"torch's {name} makes {fresh.value} in {dtype}, in no kernel"
            keys = self._key(Origin(kind, fresh.value, deed, *_users_line()), is_constant)
            parents = fresh.parents
            return keys if parents is None else np.where(is_fault(parents), parents, keys)

        shadow = self._shadows.of(tensor)
        if func.namespace != "aten":  # A custom operator's kernels have left their own keys.
            classes = classes * (shadow == 0)
        np.copyto(shadow, passed_on(classes, keyed, rule, make), where=classes > 0)

    def keyed(self, tensor: torch.Tensor, reader: str | None) -> Keyed | None:
        """A tensor's keys. `reader` is the operator that reads it, or None for an output."""
        if (classes := classes_in(tensor)) is None:
            return None
        keys = np.asarray(self._shadows.of(tensor) * (classes > 0))
        if (unknown := (classes > 0) & (keys == 0)).any():
            is_poison = poison.holds_poison(tensor).numpy() & (tensor.itemsize > 1)
            subject = f"torch's {reader} reads" if reader else "The output holds"
            line = _users_line() if reader else ()
            for new, value, (kind, clause) in self._shadows.outside(
                storage_of(tensor), classes * unknown, is_poison
            ):
                origin = Origin(kind, value, f"{subject} {value}, {clause}", *line)
                keys = np.where(new, self._key(origin, value == -math.inf), keys)
        return Keyed(classes, keys)

    def _key(self, origin: Origin, meant: bool) -> Array:
        identity = origin.file, origin.line, origin.deed
        return self._ledger.shared(identity, partial(_same, origin), _ONE, meant=meant)


class _UnderDynamo(InTorch):
    skips_dynamo = True

    def __torch_dispatch__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__torch_dispatch__(*args, **kwargs)


def in_torch(ledger: Ledger, shadows: Shadows) -> InTorch:
    return (_UnderDynamo if "torch._dynamo" in sys.modules else InTorch)(ledger, shadows)


def _same(origin: Origin, _index: int) -> Origin:
    return origin


def _users_line() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_USER):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
