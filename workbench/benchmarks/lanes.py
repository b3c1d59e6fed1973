"""Time the lane tools themselves against their limits. This says nothing of any GPU's speed."""

import argparse
import time
from collections.abc import Callable

import numpy as np

from workbench import lanes
from workbench.benchmarks.scorecard import Scorecard, add_options
from workbench.lanes.layouts.rows import row_map

REPEATS = 5


def _free_cast() -> bool:
    return lanes.shape_cast((1024, 1024), (32, 32, 1024), (1, 32, 1024)).exact == (32, 1024)


def _wrong_cast() -> bool:
    return lanes.shape_cast((2**20,), (1024, 1024), (1024, 16)).verdict == "wrong elements"


def _irees_softmax() -> bool:
    simulated = lanes.softmax(np.full((16, 128, 128), 5, np.float32))
    shuffles = any(step.op == "shuffle_xor" for step in simulated.trace)
    return shuffles and bool((simulated.values == 0.0078125).all())


TASKS: dict[str, tuple[Callable[[], bool], float]] = {
    "shape_cast of 2^20 elements, free": (_free_cast, 1.0),
    "shape_cast of 2^20 elements, wrong": (_wrong_cast, 1.0),
    "IREE's softmax, 16×128×128": (_irees_softmax, 5.0),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    card = Scorecard()
    for name, (task, limit) in TASKS.items():
        answers, times = zip(*(_timed(task) for _ in range(REPEATS)), strict=True)
        card.check(name, all(answers))
        card.at_most(f"{name}: the slowest of {REPEATS}", max(times), limit, " s")
    return card.finish()


def _timed(task: Callable[[], bool]) -> tuple[bool, float]:
    row_map.cache_clear()  # Each repeat does a first call's work.
    start = time.perf_counter()
    return task(), time.perf_counter() - start
