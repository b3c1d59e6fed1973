"""The arithmetic that a variant is allowed, and how much error that explains."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from workbench.formats.tensor_cores import LOVELACE, TF32_FRACTION_BITS, Adder
from workbench.triton_support.targets import TARGETS

Precision = torch.dtype | str | None

F32 = torch.finfo(torch.float32)
_TF32_EPS = 2.0**-TF32_FRACTION_BITS
_TF32_BIAS = 3 * _TF32_EPS  # Cutting an operand loses 0.36 eps, and products come in chains.
_STATED_ROOM = 4


class Rounding(NamedTuple):
    """The limits for one output. `element` and `bias` are in units of `eps`."""

    eps: float
    element: float
    bias: float
    least: float
    """The least subnormal number."""
    room: float
    """How much more a variant may lose to cancellation because it states its precision."""

    @property
    def wide_eps(self) -> float:
        """The eps of the accumulators, which are f32 or wider whatever the output is."""
        return min(self.eps, F32.eps)

    @property
    def is_narrow(self) -> bool:
        return self.eps > F32.eps


@dataclass(frozen=True)
class Arithmetic:
    """What a variant has stated as its precision, and the tensor cores that its call has used."""

    precision: Precision = None
    adders: tuple[Adder, ...] = ()
    uses_tf32: bool = False
    is_assumed: bool = False
    """If True, the tensor cores count only where the reference multiplies matrices."""

    @classmethod
    def of_launches(cls, precision: Precision, launches: Iterable[Any]) -> "Arithmetic":
        used = {(TARGETS[launch.target], unit) for launch in launches for unit in launch.flops}
        adders = tuple(target.adders[unit] for target, unit in used if unit in target.adders)
        return cls(precision, adders, any(unit == "tf32" for _, unit in used))

    @classmethod
    def on_a_gpu(cls, precision: Precision, dtypes: Iterable[torch.dtype]) -> "Arithmetic":
        """A real GPU does not say what it used, so assume the worst adder for each input type."""
        sizes = {dtype.itemsize for dtype in dtypes if dtype.is_floating_point}
        used = {"fp8": 1 in sizes, "f16": 2 in sizes, "tf32": precision == "tf32"}
        adders = tuple(LOVELACE[unit] for unit, is_used in used.items() if is_used)
        # A 16-bit kernel often multiplies its f32 intermediate results in TF32.
        return cls(precision, adders, uses_tf32=2 in sizes, is_assumed=True)

    def rounding(self, *dtypes: torch.dtype) -> Rounding:
        """Return the limits for the coarsest of `dtypes` and the stated precision.

        Nobody computes in fp8 or in integers, so those count as f32. In 32 bits a sum rounds at
        every step, and in 16 bits only results are rounded, which is why the limits differ so much.
        """
        kinds = [x for x in (*dtypes, self.precision) if isinstance(x, torch.dtype)]
        infos = [F32 if is_discrete(kind) else torch.finfo(kind) for kind in kinds]
        info = max(infos, key=lambda info: info.eps)
        eps = max(info.eps, _TF32_EPS) if self.precision == "tf32" else info.eps
        is_stated = self.precision == "tf32" or (
            isinstance(self.precision, torch.dtype) and not is_discrete(self.precision)
        )
        element, bias = (2, 0.75) if eps > F32.eps else (256, 16)
        least = max(x.smallest_normal * x.eps for x in infos)
        return Rounding(eps, element, bias, least, _STATED_ROOM if is_stated else 1)

    def truncation(self, depth: int, one_sidedness: float) -> float:
        """Return the share of a sum of `depth` products that tensor cores may cut off.

        They truncate the running sum after each group of products, and each product below the sum's
        last bit. The second loss cancels unless the products have one sign.
        """
        terms = math.sqrt(depth) + one_sidedness * depth
        losses = [
            (depth / adder.group * 2.0**-adder.result_bits + terms * 2.0**-adder.fraction_bits) / 2
            for adder in self.adders
        ]
        return max(losses, default=0.0) if depth > 1 else 0.0

    def operand_bias(self, depth: int) -> float:
        """Return the share of a result that is lost by cutting f32 operands to TF32."""
        return _TF32_BIAS if self.precision == "tf32" or (self.uses_tf32 and depth > 1) else 0.0


def is_discrete(dtype: torch.dtype) -> bool:
    """Return True for bools, integers and fp8, whose values are codes and not approximations."""
    return not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize == 1
