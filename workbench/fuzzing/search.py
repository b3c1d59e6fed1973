"""Choose what to try. Each choice depends on the seed and on earlier outcomes, never on the time.

First comes one change at a time, the likeliest first, with pauses to shrink what has failed. Then
each dimension is made long. Last, changes that passed are combined at random, for as long as that
takes a mask or a branch a new way.
"""

import math
import random
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from workbench.fuzzing import changes as catalogue
from workbench.fuzzing.causes import Cause, Shrinker, least_sizes, overlaps
from workbench.fuzzing.changes import Change, Changes, Dimension, Resize, combined
from workbench.fuzzing.dimensions import Ties
from workbench.fuzzing.distributions import Drawn
from workbench.fuzzing.outcomes import Outcome
from workbench.fuzzing.trials import Trial, Trials

_CPU_BLOCKS = (4, 8, 16, 32, 64)  # Vectors and unrolled loops have such widths.
_LEAST_BLOCK = 4
_LONG_SIZES = tuple(4**power for power in range(4, 9))  # The last is a grid's limit on two axes.
_HUGE = 2**32
_SHRINK_AFTER = 1  # The changes up to this rank are tried before any failure is shrunk.
_LAST_RANK = 5
_FRUITLESS_TRIES = 150
_REDRAWS = 6


class Search:
    def __init__(self, trials: Trials, vary: Collection[str], seed: int) -> None:
        self._trials, self._writer, self._vary = trials, trials.writer, vary
        self._example, self._random = trials.writer.example, random.Random(seed)
        self._ways = set(trials.example.outcome.ways)
        self._blocks = sorted({n for way in self._ways for n in way.tile if n >= _LEAST_BLOCK})
        self._fruitful: list[Changes] = [()]
        self.dimensions: list[Dimension] = []
        self.causes: list[Cause] = []
        self.notes: list[str] = []
        self.untried: list[tuple[int, int, Change]] | None = None
        """Each has its rank, and the block that it is meant to cross or 0."""

    def run(self, has_reference: bool, gradient_axes: int) -> None:
        self._keep_what_is_relied_on()
        if "shape" in self._vary:
            found = Ties(self._writer, self._trials.answer, has_reference).dimensions()
            self.dimensions = list(filter(self._keeps_the_structure, found))
            self._note_fixed_axes(found)
        self.untried = list(self._single_changes(has_reference, gradient_axes))
        for last_rank in range(_SHRINK_AFTER, _LAST_RANK + 1):
            while (
                self.untried and self._rank(entry := min(self.untried, key=self._rank)) <= last_rank
            ):
                self._try((entry[2],))
                self.untried.remove(entry)
            self._shrink()
        for dimension in self.dimensions:
            self._lengthen(dimension)
        fruitless = 0
        while fruitless < _FRUITLESS_TRIES:
            self._shrink()
            fruitless = 0 if self._try(self._mutant()) else fruitless + 1

    def _redrawn(self, kept: frozenset[str], changes: Changes = (), seed: int = 0) -> Outcome:
        if recipe := replace(self._writer, kept=kept).recipe(changes):
            seeding = [f"torch.default_generator.manual_seed({seed})"] * bool(seed)
            recipe = replace(recipe, lines=(*seeding, *recipe.lines))
        return (recipe and self._trials.outcome(recipe, "new values")) or Outcome("refused")

    def _keep_what_is_relied_on(self) -> None:
        """A function may rely on what no distribution shows, such as rows that add up to 1.

        Then every draw fails. If only some do, the example has passed by luck.
        """
        if self._redrawn(frozenset()).status == "ok":
            return
        kept, unlucky = frozenset(self._example.operands), []
        for name, fit in self._writer.fits.items():
            outcome = self._redrawn(kept - {name})
            opening = f"The values of {name} were not varied, since others like them"
            if outcome.status == "ok":
                kept -= {name}
            elif outcome.status == "refused":
                self.notes.append(f"{opening} are not allowed.")
            else:
                self.notes.append(
                    f"{opening} fail. That is a bug, unless the function relies on a property of "
                    f"the example's: {outcome.message}"
                )
                others = (self._redrawn(kept - {name}, seed=1 + i) for i in range(_REDRAWS))
                if isinstance(fit, Drawn) and any(x.status == "ok" for x in others):
                    unlucky.append(catalogue.redrawn(name, fit))
        self._writer.kept = kept
        for edit in unlucky:
            self._try((edit,))

    def _note_fixed_axes(self, dimensions: Iterable[Dimension]) -> None:
        """An axis of size 1 is most often meant to be broadcast."""
        free = {tie.axis for dimension in dimensions for tie in dimension.ties}
        axes = (x for x in self._example.axes if x.size(self._example.shapes) > 1)
        if fixed := ", ".join(str(axis) for axis in axes if axis not in free):
            self.notes.append(f"No other size was found to be allowed for {fixed}.")

    def _keeps_the_structure(self, dimension: Dimension) -> bool:
        """The values that are kept may have their property along this very dimension."""
        kept = self._writer.kept
        if kept.isdisjoint(tie.axis.name for tie in dimension.ties):
            return True
        passes = self._redrawn(kept, (Resize(dimension, dimension.size),)).status == "ok"
        if not passes:
            self.notes.append(f"{dimension.axis} was not varied, since its values depend on it.")
        return passes

    def _single_changes(
        self, has_reference: bool, gradient_axes: int
    ) -> Iterator[tuple[int, int, Change]]:
        for dimension in self.dimensions:
            for rank, block, size in self._sizes(dimension):
                if (change := _resize(dimension, size)).size != dimension.size:
                    yield rank, block, change
            if self._ways or self._trials.example.outcome.integers:
                yield 1, 0, self._huge(dimension)
        fits = {name: x for name, x in self._writer.fits.items() if name not in self._writer.kept}
        written = self._trials.example.outcome.written
        edits = [
            *catalogue.layouts(
                self._example, written | self._writer.kept, fits, gradient_axes * has_reference
            ),
            *(
                x
                for x in catalogue.values(self._example, fits)
                if has_reference or not x.is_ignored
            ),
            *catalogue.dtypes(self._example),
        ]
        yield from ((edit.rank, 0, edit) for edit in edits if edit.kind in self._vary)

    def _sizes(self, dimension: Dimension) -> Iterator[tuple[int, int, int]]:
        size = dimension.size
        blocks = self._blocks or _CPU_BLOCKS
        yield 0, 0, max(size + size // 2 | 1, 3)
        yield from ((1, 0, n) for n in (1, size + size // 2, 2 * max(blocks[-1], size) + 1))
        yield from ((2, 0, n) for n in (size - 1, size // 2, 2 * size))
        yield from ((3, 0, n) for n in (size + 1, 2, 3, 4 * size))
        yield 4, 0, 0
        for block in reversed(blocks):
            yield from ((2, block, n) for n in (block + 1, block + block // 2, block - 1))
            yield from ((3, block, n) for n in (block, 2 * block, 3 * block))

    def _huge(self, dimension: Dimension) -> Resize:
        """A kernel may widen only its offset along the first axis, so each entry is huge."""
        shapes = self._example.shapes
        axes = [tie.axis for tie in dimension.ties if tie.axis.number is not None]
        largest = max(math.prod(shapes[axis.name][bool(axis.number) :]) for axis in axes)
        return Resize(dimension, dimension.size * -(-_HUGE // max(largest, 1)), is_huge=True)

    def _rank(self, entry: tuple[int, int, Change]) -> int:
        """A block's sizes wait unless a mask or a branch with such a tile has a way left to go."""
        rank, block, _ = entry
        lacking = (way for way in self._ways if block in way.tile and way.other not in self._ways)
        return rank + 2 * bool(block and not any(lacking))

    def _try(self, changes: Changes) -> bool:
        """Return True if the input has shown something new."""
        if self._trials.has_tried(changes) or (trial := self._trials.of(changes)) is None:
            return False
        is_new = not trial.outcome.ways <= self._ways
        self._ways |= trial.outcome.ways
        if trial.outcome.failed:
            return self._note_failure(trial)
        if is_new and _can_be_combined(trial):
            self._fruitful.append(changes)
        return is_new

    def _note_failure(self, trial: Trial) -> bool:
        self.causes.append(new := Cause(trial, [trial]))
        Shrinker(new, self._trials, self.dimensions).drop_changes()
        known = next(cause for cause in self.causes if cause.explains(new.smallest))
        if known is not new:
            known.trials += [x for x in self.causes.pop().trials if x not in known.trials]
        return known is new

    def _shrink(self) -> None:
        for cause in sorted(self.causes, key=lambda x: x.smallest.outcome.status != "wrong"):
            if not cause.is_shrunk:
                Shrinker(cause, self._trials, self.dimensions).shrink()

    def _lengthen(self, dimension: Dimension) -> None:
        """Launchers change their plan at large sizes. The others shrink, to keep the cost down."""
        others: Changes = ()
        for change in least_sizes(self._trials, self.dimensions):
            if not overlaps(change.subject, (Resize(dimension, 0), *others)):
                others += (change,)
        odd = self._trials.of((_resize(dimension, dimension.size + 1),))
        extra = int(odd is not None and odd.outcome.status == "ok")
        for size in (size for size in _LONG_SIZES if size > 2 * dimension.size):
            changes = combined(others, _resize(dimension, size + extra))
            self._try(changes)
            if (trial := self._trials.of(changes)) is None or trial.outcome.status != "ok":
                return

    def _mutant(self) -> Changes:
        """Take an input that went a new way, and make changes to it that are right on their own."""
        pick = self._random.choice
        rows = filter(_can_be_combined, self._trials.rows)
        passed = [trial.changes[0] for trial in rows if len(trial.changes) == 1]
        blamed = {subject for cause in self.causes for subject in cause.subjects}
        changes = pick(self._fruitful)
        for _ in range(self._random.randint(1, 3) if passed else 0):
            kind = pick(
                [x for x in ("shape", *catalogue.KINDS) if any(y.kind == x for y in passed)]
            )
            change = pick([x for x in passed if x.kind == kind])
            if isinstance(change, Resize):
                if change.subject not in blamed and self._random.random() < 0.5:
                    change = _resize(change.subject, self._random.randint(1, 2 * change.size))
                rest = tuple(x for x in changes if x.subject != change.subject)
                changes = changes if overlaps(change.subject, rest) else combined(rest, change)
            else:  # Two edits of values would make what neither is meant to.
                changes = combined(
                    tuple(x for x in changes if x.kind != kind or kind == "layout"), change
                )
        return changes


def _can_be_combined(trial: Trial) -> bool:
    """Arrays that are empty, or too large to make, would hide what other changes do."""
    return trial.outcome.status == "ok" and not (trial.is_empty or trial.is_huge)


def _resize(dimension: Dimension, size: int) -> Resize:
    return Resize(dimension, -(-size // dimension.step) * dimension.step)
