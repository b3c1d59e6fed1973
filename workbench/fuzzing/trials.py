"""Try inputs until the time or the count is up, and keep what came of each."""

import time
from dataclasses import dataclass
from typing import Any

from workbench.fuzzing.changes import Changes, Resize, describe
from workbench.fuzzing.example import Shapes
from workbench.fuzzing.outcomes import Outcome
from workbench.fuzzing.recipes import Recipe, Writer
from workbench.fuzzing.worker import CrashError, Worker

_LEAST_PATIENCE = 10  # An input may take this many seconds, or several times the example's.
_SLOWDOWN = 10


class OutOfBudget(Exception):
    """The time is up, or the count of trials."""


@dataclass(frozen=True, eq=False)
class Trial:
    changes: Changes
    shapes: Shapes
    outcome: Outcome

    @property
    def is_empty(self) -> bool:
        return any(isinstance(change, Resize) and not change.size for change in self.changes)

    @property
    def is_huge(self) -> bool:
        return any(isinstance(change, Resize) and change.is_huge for change in self.changes)


class Trials:
    def __init__(
        self,
        writer: Writer,
        worker: Worker,
        example: Trial,
        took: float,
        budget: float,
        most: float,
    ) -> None:
        self.writer, self.example, self._worker, self._most = writer, example, worker, most
        self._deadline = time.monotonic() + budget
        self._patience = max(
            _LEAST_PATIENCE, _SLOWDOWN * took, budget / 3 * bool(example.outcome.integers)
        )
        self._known: dict[Changes, Trial | None] = {(): example}
        self.rows: list[Trial] = []
        self.too_slow: list[str] = []

    def of(self, changes: Changes) -> Trial | None:
        """Try an input, once. Return None if it is not allowed."""
        if changes not in self._known:
            if len(self.rows) >= self._most:
                raise OutOfBudget
            recipe, trial = self.writer.recipe(changes), None
            if recipe and (outcome := self.outcome(recipe, describe(changes))):
                self.rows.append(trial := Trial(changes, recipe.shapes, outcome))
            self._known[changes] = trial
        return self._known[changes]

    def has_tried(self, changes: Changes) -> bool:
        return changes in self._known

    def answer(self, recipe: Recipe) -> Shapes | None:
        try:
            shapes: Shapes | None = self._call("answer", recipe)
        except (CrashError, TimeoutError):
            return None
        return shapes

    def outcome(self, recipe: Recipe, words: str) -> Outcome | None:
        """An earlier input may have damaged the process, so a crash counts only in a new one."""
        for _ in range(2):
            try:
                outcome: Outcome | None = self._call("judge", recipe)
                return outcome
            except CrashError as crash:
                outcome = Outcome("error", str(crash), "crash")
            except TimeoutError:
                return self._hang(recipe, words)
        return outcome

    def _hang(self, recipe: Recipe, words: str) -> Outcome | None:
        """A larger input, or a kernel that is compiled anew, may rightly take long."""
        pairs = [zip(recipe.shapes[x], was, strict=True) for x, was in self.example.shapes.items()]
        is_near = all(new <= 2 * old + 1 for pair in pairs for new, old in pair)
        if is_near and not self.example.outcome.ways | self.example.outcome.integers:
            return Outcome("error", f"it did not end in {self._patience:.0f} s", "hang")
        self.too_slow.append(words)
        return None

    def _call(self, method: str, recipe: Recipe) -> Any:
        left = self._deadline - time.monotonic()
        try:
            if left > 0:
                return self._worker.call(min(left, self._patience), method, recipe)
        except TimeoutError:
            if left > self._patience:
                raise
        raise OutOfBudget
