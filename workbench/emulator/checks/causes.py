"""The causes of a launch's taints, and the finding that each makes where it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.emulator.executor.ttir import Place
from workbench.emulator.executor.values import Array

if TYPE_CHECKING:
    from workbench.emulator.executor.scheduler import Group

# A taint is its kind's rank, then a number. Where two meet, the larger goes on.
MASKED, OVERFLOW, UNDEFINED, UNINITIALIZED = range(1, 5)
_RANKS = {
    "masked_value": MASKED,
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
    place: Place
    story: str
    argument: str | None


class Causes:
    def __init__(self) -> None:
        self.has_overflow = False
        self._numbers: dict[tuple[str, Place, str | None], int] = {}
        self._causes: dict[int, _Cause] = {}

    def mark(
        self, lanes: Array, kind: str, place: Place, story: str, argument: str | None = None
    ) -> Array:
        """The taint of `lanes`. Of each line's causes of a kind, the first story is kept."""
        number = _RANKS[kind] << _NUMBER_BITS | len(self._numbers) % (1 << _NUMBER_BITS)
        number = self._numbers.setdefault((kind, place, argument), number)
        self._causes.setdefault(number, _Cause(kind, place, story, argument))
        self.has_overflow |= kind == "int32_overflow"
        return lanes * np.int16(number)

    def report(
        self, group: Group, taint: Array, use: str, place: Place | None, argument: str | None = None
    ) -> None:
        """`taint` is of the lanes that are used."""
        if use != ADDRESS:  # Elsewhere a wrapped integer may well be meant.
            taint = taint * (kind_of(taint) != OVERFLOW) if self.has_overflow else taint
        for number in np.unique(taint[taint > 0]).tolist() if taint.any() else ():
            kind, origin, story, source = self._causes[number]
            row, *element = np.unravel_index(np.argmax(taint == number), taint.shape)
            lane = f"program {group.launch.coordinates(group.programs[row])}"
            lane += f", lane {list(map(int, element))}" if element else ""
            what = f"{use} in {argument}" if argument else use
            what += f" at line {place.line}" if place and place != origin else ""
            count = np.count_nonzero(taint == number) * len(group.programs) // len(taint)
            message = f"{story}, and reaches {what} ({lane}){_ADVICE.get(kind, '')}"
            group.launch.report(kind, origin, source or argument, message, int(count))
