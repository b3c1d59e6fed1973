"""Choose the configurations to try next.

The search sees only costs, so it can be replayed on a recorded space.
"""

import math
import random
from collections.abc import Generator, Iterator, Mapping
from itertools import islice

from workbench.tuning.space import Point, Region

BATCH = 8
"""This many new configurations are timed side by side."""
_FIRST_DRAWS = 2 * BATCH
_BASIN_KEYS = 2  # A start that differs from a known optimum in so few keys would climb back to it.
_SHORT_AXIS = 32


def batches(
    region: Region, costs: Mapping[Point, float], trials: int, seed: int
) -> Iterator[list[Point]]:
    """Yield batches of new points. Enter each one's costs in `costs` before asking for the next.

    Lower is better, and a point that failed or has no time costs infinity.
    """
    if region.is_listed:
        points = region.sample  # In a random order, a good one to race against comes early.
        yield from (points[start : start + BATCH] for start in range(0, len(points), BATCH))
        return
    for batch in _restarted(region, costs, random.Random(seed)):
        yield batch[: trials - len(costs)]
        if len(costs) >= trials:
            return


def _restarted(
    region: Region, costs: Mapping[Point, float], chooser: random.Random
) -> Iterator[list[Point]]:
    """Draw a few at random, and climb from the best point that is far from each optimum so far."""
    untried = (point for point in region.sample if point not in costs)
    optima: list[Point] = []
    spent: set[Point] = set()
    while batch := list(islice(untried, BATCH)):
        yield batch
        if len(costs) < min(_FIRST_DRAWS, len(region.sample)):
            continue
        # In a space of few keys, every point is that near to every other.
        near = min(_BASIN_KEYS, sum(len(axis) > 1 for axis in region.space.axes.values()) - 1)
        timed = [point for point in costs if costs[point] < math.inf and point not in spent]
        for start in sorted(timed, key=costs.__getitem__):
            spent.add(start)
            if all(_keys_apart(start, optimum) > near for optimum in optima):
                optima.append((yield from _climb(region, costs, start, optima, chooser)))
                break


def _climb(
    region: Region,
    costs: Mapping[Point, float],
    here: Point,
    optima: list[Point],
    chooser: random.Random,
) -> Generator[list[Point], None, Point]:
    """Move as soon as a batch of neighbours holds a better one, and return the last point."""
    left = set(optima)  # Costs change on the way, which must not send the climb in circles.
    while True:
        neighbours = _neighbours(region, here, chooser)
        if batch := [point for point in neighbours if point not in costs][:BATCH]:
            yield batch
        known = [point for point in neighbours if point in costs and point not in left]
        best = min([here, *known], key=costs.__getitem__)
        if best != here:
            left.add(here)
            here = best
        elif not batch:
            return here


def _neighbours(region: Region, point: Point, chooser: random.Random) -> list[Point]:
    """Return the points that differ in one key, the nearest values first.

    Along a long axis, only the values at distances of 1, 2, 4 and so on are taken.
    """
    found = []
    for index, (place, axis) in enumerate(zip(point, region.space.axes.values(), strict=True)):
        steps = range(1, len(axis) + 1)
        strides = (
            steps if len(axis) <= _SHORT_AXIS else [2**x for x in range(len(axis).bit_length())]
        )
        for rank, stride in enumerate(strides):
            for other in (place - stride, place + stride):
                neighbour = (*point[:index], other, *point[index + 1 :])
                if 0 <= other < len(axis) and region.allows(neighbour):
                    found.append((rank, chooser.random(), neighbour))
    return [neighbour for *_, neighbour in sorted(found)]


def _keys_apart(one: Point, other: Point) -> int:
    return sum(a != b for a, b in zip(one, other, strict=True))
