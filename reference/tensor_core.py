"""One output of a tensor core's matrix instruction, in exact arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from workbench.formats.tensor_cores import Adder


class Operand(NamedTuple):
    """A finite number, and the exponent that the hardware reads in it."""

    value: Fraction
    exponent: int


def operand(value: float, least_exponent: int) -> Operand:
    """A subnormal is not normalised: it counts as its format's least exponent."""
    return Operand(Fraction(value), max(math.frexp(value)[1] - 1, least_exponent))


def dot(
    a: Sequence[Operand], b: Sequence[Operand], c: float, adder: Adder, *, in_f16: bool = False
) -> float:
    """a · b + c, for finite results. The accumulator is f32, or f16."""
    least_exponent = -14 if in_f16 else -126
    products = [
        Operand(x.value * y.value, x.exponent + y.exponent) for x, y in zip(a, b, strict=True)
    ]
    for start in range(0, len(products), adder.group):
        terms = [operand(c, least_exponent)]
        for first in range(start, min(start + adder.group, len(products)), adder.exact_run):
            run = products[first : first + adder.exact_run]
            terms.append(Operand(Fraction(sum(x.value for x in run)), run[0].exponent))
        largest = max((term.exponent for term in terms if term.value), default=0)
        quantum = Fraction(2) ** (largest - adder.fraction_bits)
        total = sum(math.trunc(term.value / quantum) for term in terms) * quantum

        exponent = operand(float(total), least_exponent).exponent
        last_place = Fraction(2) ** (exponent - (10 if in_f16 else adder.result_bits))
        c = float((round if in_f16 else math.trunc)(total / last_place) * last_place)
    return c
