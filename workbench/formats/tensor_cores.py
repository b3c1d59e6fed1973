"""How NVIDIA's tensor cores add, as data. reference/tensor_core.py says what the numbers mean.

The figures are Khattak and Mikaitis's ("Accurate Models of NVIDIA Tensor Cores"), and Microsoft's
MMA-Sim's where those have none.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Adder:
    group: int
    """The products that are added at once."""
    fraction_bits: int
    """What each term keeps below the group's largest exponent."""
    result_bits: int = 23
    """The fraction bits that an f32 result keeps."""
    exact_run: int = 1
    """Products that share their scales, and are added exactly into one term."""


TF32_FRACTION_BITS = 10

AMPERE = {"f16": Adder(8, 24), "tf32": Adder(4, 24)}
LOVELACE = AMPERE | {"fp8": Adder(16, 13, result_bits=13)}
HOPPER = {"f16": Adder(16, 25), "tf32": Adder(8, 25), "fp8": Adder(32, 13, result_bits=13)}
BLACKWELL = HOPPER | {"fp8": Adder(32, 25), "fp4": Adder(64, 35, exact_run=16)}
