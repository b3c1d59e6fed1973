"""The one table of floats narrower than f32, and int8. `ml_dtypes` defines the floats' bits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class ElementFormat:
    """A small float with a sign and subnormals."""

    name: str
    numpy_name: str
    dtype_name: str = "uint8"
    """torch's name for its bytes."""
    ir_name: str | None = None
    """Its type in Triton's IR."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.numpy_name)

    @cached_property
    def bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).bits)

    @cached_property
    def mantissa_bits(self) -> int:
        return int(ml_dtypes.finfo(self.dtype).nmant)

    @property
    def per_byte(self) -> int:
        """Two FP4 codes share a byte. An FP6 code has the low bits of its own."""
        return 8 // self.bits

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.bits - 1) - 1

    @cached_property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return int(ml_dtypes.finfo(self.dtype).minexp)

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @cached_property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).max)

    @cached_property
    def values(self) -> tuple[float, ...]:
        """What each code is worth."""
        codes = np.arange(1 << self.bits, dtype=f"u{self.dtype.itemsize}")
        return tuple(codes.view(self.dtype).astype(np.float32).tolist())


class IntegerFormat(ElementFormat):
    """Two's complement. Its values are spaced as those of a float whose only binade is the last."""

    bits = 8
    mantissa_bits = 6
    min_exponent = 6
    largest = 127.0


E2M1 = ElementFormat("E2M1", "float4_e2m1fn", "float4_e2m1fn_x2")
E2M3 = ElementFormat("E2M3", "float6_e2m3fn")
E3M2 = ElementFormat("E3M2", "float6_e3m2fn")
E4M3 = ElementFormat("E4M3", "float8_e4m3fn", "float8_e4m3fn", "f8E4M3FN")
E5M2 = ElementFormat("E5M2", "float8_e5m2", "float8_e5m2", "f8E5M2")
E4M3FNUZ = ElementFormat("E4M3FNUZ", "float8_e4m3fnuz", "float8_e4m3fnuz", "f8E4M3FNUZ")
E5M2FNUZ = ElementFormat("E5M2FNUZ", "float8_e5m2fnuz", "float8_e5m2fnuz", "f8E5M2FNUZ")
F16 = ElementFormat("F16", "float16", "float16", "f16")
BF16 = ElementFormat("BF16", "bfloat16", "bfloat16", "bf16")
INT8 = IntegerFormat("INT8", "int8", "int8")

SMALL_FLOATS = (E2M1, E2M3, E3M2, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, F16, BF16)
