"""What running code and whoever watches it tell each other, without importing each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workbench.emulator.counts.record import Record
    from workbench.emulator.findings import Finding


class InterruptedWarning(UserWarning):
    """Ctrl-C has ended a run, which returns the cases that had finished."""


@dataclass
class Observation:
    """What one call of a variant said about itself."""

    untimed: str | None = None
    counts: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    launches: list[Record] = field(default_factory=list)
    """The emulator's findings, and its record of each launch."""


_current: ContextVar[Observation | None] = ContextVar("observation", default=None)


@contextmanager
def observe() -> Iterator[Observation]:
    observation = Observation()
    token = _current.set(observation)
    try:
        yield observation
    finally:
        _current.reset(token)


def current_observation() -> Observation | None:
    return _current.get()


def mark_untimed(reason: str) -> None:
    """Say that the running code is emulated or simulated, so that its time means nothing."""
    if (observation := _current.get()) is not None:
        observation.untimed = reason


def count(**counts: float) -> None:
    """Add to the running variant's counts, which become columns of the results' frame.

    Outside an experiment this does nothing.
    """
    if (observation := _current.get()) is None:
        return
    for name, amount in counts.items():
        if not isinstance(amount, Real):
            raise TypeError(f"count {name} = {amount!r} is not a number; pass an int or a float.")
        observation.counts[name] = observation.counts.get(name, 0) + amount
