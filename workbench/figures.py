"""Write a number as a reader wants it: three significant digits, and no exponent."""

import math
from decimal import Decimal


def figure(value: float, digits: int = 3) -> str:
    if not math.isfinite(value) or not (value == 0 or 1e-7 <= abs(value) < 1e12):
        return f"{value:.{digits}g}"
    return f"{Decimal(f'{value:.{digits - 1}e}'):,f}"


def times(ratio: float) -> str:
    return f"{figure(ratio)}×"
