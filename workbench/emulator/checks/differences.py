"""Tell whether two runs of a launch differ by more than the order of their sums can explain."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from workbench.emulator.executor.kernel import prepared
from workbench.emulator.ir.values import NARROW
from workbench.emulator.memory.snapshots import Pair
from workbench.emulator.operations.matrix_instructions import is_tf32
from workbench.triton_support.launch import Launch

_ROUNDINGS = ("arith.truncf", "tt.fp_to_fp", "arith.addf", "tt.atomic_rmw", "tt.dot")
_WIDE_EPSILONS = 256  # As the gate allows a result in f32 or f64.


class Rounding(NamedTuple):
    """The coarsest rounding in some kernels."""

    epsilon: float = 0.0
    to_integers: bool = False

    @classmethod
    def of(cls, launches: Iterable[Launch]) -> "Rounding":
        operations = [op for each in launches for op in prepared(each.kernel).module.operations]
        rounded = {op.result_types[0].element for op in operations if op.name in _ROUNDINGS}
        if any(map(is_tf32, operations)):
            rounded.add("f16")  # TF32 has as many fraction bits.
        bits = [NARROW[element].mantissa_bits for element in rounded & NARROW.keys()]
        to_integers = any(op.name.startswith("arith.fpto") for op in operations)
        return cls(2.0 ** -min(bits) if bits else 0.0, to_integers)


def difference(pair: Pair, rounding: Rounding | None) -> str | None:
    """Say where a tensor has first changed beyond `rounding`, or with None at all."""
    first, second, start = pair
    if first.is_floating_point():
        own = _WIDE_EPSILONS * (2**-52 if first.itemsize == 8 else 2**-23)
        relative = max(2 * rounding.epsilon, own) if rounding else 0.0
        first, second = first.double(), second.double()
        finite = first[first.isfinite()]
        typical = float(finite.square().mean().sqrt()) if len(finite) else 0.0
        differs = ~torch.isclose(second, first, relative, relative * typical, equal_nan=True)
    else:
        differs = first != second
        if rounding and rounding.to_integers and first.dtype != torch.bool:
            differs &= (first.long() - second.long()).abs() > 1
    if not differs.any():
        return None
    index = tuple(differs.nonzero()[0].tolist())
    element = [each + start for each in index]
    return f"{element} from {first[index].item():.8g} to {second[index].item():.8g}"
