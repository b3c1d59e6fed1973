"""Write as a reader wants it: numbers with three digits and no exponent, and lists of remarks."""

import math
from collections.abc import Iterable
from decimal import Decimal


def figure(value: float, digits: int = 3) -> str:
    if not math.isfinite(value) or not (value == 0 or 1e-7 <= abs(value) < 1e12):
        return f"{value:.{digits}g}"
    return f"{Decimal(f'{value:.{digits - 1}e}'):,f}"


def times(ratio: float) -> str:
    return f"{figure(ratio)}×"


def span(ratios: Iterable[float]) -> str:
    """The least and the greatest ratio, as a chart labels them."""
    ordered = sorted(ratios)
    return " to ".join(dict.fromkeys(map(times, (ordered[0], ordered[-1]))))


def clauses(texts: Iterable[str]) -> str:
    """Join remarks with semicolons. Only the last keeps its full stop."""
    kept = [text for text in texts if text]
    return "; ".join([*(text.removesuffix(".") for text in kept[:-1]), *kept[-1:]])
