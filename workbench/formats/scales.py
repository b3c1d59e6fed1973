"""The E8M0 scale byte, and the rules that choose it. A byte s is worth 2^(s - SCALE_BIAS)."""

from dataclasses import dataclass

SCALE_BIAS = 127
NAN_SCALE = 255


@dataclass(frozen=True)
class ScaleRule:
    """With a block's largest magnitude m * 2^e, the scale doubles when m passes `limit`."""

    limit: float
    inclusive: bool

    def threshold(self, mantissa_bits: int) -> int:
        """The smallest mantissa field that passes."""
        return int((self.limit - 1) * 2**mantissa_bits) + (not self.inclusive)


SCALE_RULES = {
    "floor": ScaleRule(2.0, inclusive=True),
    "even": ScaleRule(1.75, inclusive=True),
    "rceil": ScaleRule(1.5, inclusive=False),
    "ceil": ScaleRule(1.0, inclusive=False),
}
