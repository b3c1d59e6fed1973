"""The causes of a launch's taints, and the finding that each makes where it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.emulator.ir import Location
from workbench.emulator.ir.values import Array

if TYPE_CHECKING:
    from workbench.emulator.memory.state import Batch

# A taint is its kind's rank, then a number. Where two meet, the larger goes on.
CAST, MASKED, HINT, OVERFLOW, UNDEFINED, UNINITIALIZED = range(1, 7)
_RANKS = {
    "undefined_cast": CAST,
    "masked_value": MASKED,
    "false_hint": HINT,
    "int32_overflow": OVERFLOW,
    "undefined": UNDEFINED,
    "uninitialized": UNINITIALIZED,
}
_NUMBER_BITS = 12
_ADVICE = {"masked_value": "; pass other=", "int32_overflow": "; cast a factor with .to(tl.int64)"}


ADDRESS = "an address"


def kind_of(taint: Array) -> Array:
    return taint >> _NUMBER_BITS


class _Cause(NamedTuple):
    kind: str
    location: Location
    message: str
    argument: str | None


class Causes:
    def __init__(self) -> None:
        self.has_overflow = False
        self._numbers: dict[tuple[str, Location, str | None], int] = {}
        self._causes: dict[int, _Cause] = {}

    def mark(
        self,
        elements: Array,
        kind: str,
        location: Location,
        message: str,
        argument: str | None = None,
    ) -> Array:
        """Return a taint for the true `elements`. A line keeps its first message of each kind."""
        number = _RANKS[kind] << _NUMBER_BITS | len(self._numbers) % (1 << _NUMBER_BITS)
        number = self._numbers.setdefault((kind, location, argument), number)
        self._causes.setdefault(number, _Cause(kind, location, message, argument))
        self.has_overflow |= kind == "int32_overflow"
        return elements * np.int16(number)

    def is_unwritten_at(self, taint: Array, loads: frozenset[Location]) -> Array:
        """Which elements are tainted since a load at one of these lines found them unwritten."""
        numbers = [number for number, cause in self._causes.items() if cause.location in loads]
        is_unwritten: Array = (kind_of(taint) == UNINITIALIZED) & np.isin(taint, numbers)
        return is_unwritten

    def report(
        self,
        batch: Batch,
        taint: Array,
        use: str,
        location: Location | None,
        argument: str | None = None,
    ) -> None:
        """Report the causes in `taint`, all of whose elements are put to this `use`."""
        if use != ADDRESS:  # Elsewhere a wrapped integer may well be meant.
            taint = taint * (kind_of(taint) != OVERFLOW) if self.has_overflow else taint
        for number in np.unique(taint[taint > 0]).tolist() if taint.any() else ():
            kind, origin, cause, source = self._causes[number]
            row, *element = np.unravel_index(np.argmax(taint == number), taint.shape)
            where = f"program {batch.launch.coordinates(batch.programs[row])}"
            where += f", element {list(map(int, element))}" if element else ""
            what = f"{use} in {argument}" if argument else use
            what += f" at line {location.line}" if location and location != origin else ""
            count = np.count_nonzero(taint == number) * len(batch.programs) // len(taint)
            message = f"{cause}, and reaches {what} ({where}){_ADVICE.get(kind, '')}"
            batch.launch.report(kind, origin, source or argument, message, int(count))
