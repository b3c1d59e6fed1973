"""Accesses that are checked a run at a time, against the same checks an element at a time."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.random_accesses import outcome
from workbench import poison
from workbench.emulator.ir.separable import Separable
from workbench.emulator.memory import access, footprints
from workbench.emulator.memory.shadows import COLUMNS
from workbench.emulator.native import access as loops
from workbench.emulator.native import checks, regions, runs
from workbench.emulator.operations import separably

BYTES = 4096


class ByElements(footprints.Footprint):
    """Each element is a run of its own, and NumPy decides whether it is in bounds."""

    def __init__(self, pointers, mask, shape, width, table):
        super().__init__(pointers, mask, shape, width, table)
        flat = np.broadcast_to(pointers, shape).ravel()
        index = np.flatnonzero(np.broadcast_to(True if mask is None else mask, shape))
        numbers = flat[index] + 2**47 >> 48
        offsets = flat[index] - (numbers << 48)
        address, first, end = table[numbers * ((numbers > 0) & (numbers < len(table)))].T[:3]
        is_inside = (
            (first <= offsets) & (offsets + width <= end) & ((address + offsets) % width == 0)
        )
        ones = np.ones_like(index)
        starts = (address + offsets) * is_inside
        self.runs = np.stack([index, ones, flat[index], width * ones, starts], 1)
        self.elements, self.faults = len(index), int(np.count_nonzero(~is_inside))


@pytest.mark.parametrize("kernel", range(8))
def test_random_kernels(kernel, monkeypatch):
    seeds = range(25)
    monkeypatch.setattr(separably, "LEAST_ELEMENTS", 1)
    fast = [outcome(kernel, seed) for seed in seeds]
    monkeypatch.setattr(separably, "LEAST_ELEMENTS", math.inf)
    monkeypatch.setattr(access, "Footprint", ByElements)
    for seed in seeds:
        assert fast[seed] == outcome(kernel, seed), seed
    kinds = Counter(finding.kind for findings, _, _ in fast for finding in findings)
    assert len(kinds) >= 3, kinds


def random_access(rng, width):
    """Pointers into region 1, as [programs, rows, columns], and their mask."""
    shape = tuple(int(rng.choice(sizes)) for sizes in ([1, 3], [1, 4], [1, 2, 40, 70]))
    stride = rng.choice([1, 1, 1, 0, -1, 3, 64, 2**46])
    tail = np.arange(shape[2]) * stride * width + np.zeros(rng.choice([1, shape[0]]), int)[:, None]
    tail += (rng.random(tail.shape) < rng.choice([0, 0.03, 1])) * rng.integers(0, 99, tail.shape)
    rows = np.arange(math.prod(shape[:2])).reshape(*shape[:2], 1) * rng.choice([1, shape[2], 80])
    head = (1 << 48) + (rows + rng.choice([0, 0, 7, -5, BYTES // width - 50])) * width
    on_rows, on_columns = (rng.random(x) < rng.choice([1, 0.9]) for x in (head.shape, shape[2]))
    mask = Separable(on_rows, on_columns[None, None], shape)
    return Separable(head, tail[:, None], shape), mask, shape


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_each_loop_against_numpy(width):
    rng, kind = np.random.default_rng(width), np.dtype(f"i{width}")
    for _ in range(300):
        memory = rng.integers(0, 100, BYTES // 8).repeat(8).astype(np.uint8)
        unwritten = (rng.random(BYTES // 8) < rng.choice([0, 0.02])).repeat(8)
        memory[unwritten] = np.resize(poison.word(2).view(np.uint8), unwritten.sum())
        touched, written = np.zeros(BYTES, np.uint8), np.zeros(BYTES, bool)
        table = np.zeros((2, COLUMNS), np.int64)
        table[1, [regions.ADDRESS, regions.END, regions.POISONED]] = memory.ctypes.data, BYTES, 1
        table[1, [regions.TOUCHED, regions.WRITTEN]] = touched.ctypes.data, written.ctypes.data
        pointers, mask, shape = random_access(rng, width)
        found = footprints.Footprint(pointers, mask, shape, width, table)
        plain = ByElements(pointers, mask, shape, width, table)
        assert (found.elements, found.faults) == (plain.elements, plain.faults)
        index, pointer = plain.runs[plain.runs[:, runs.START] > 0].T[[runs.INDEX, runs.POINTER]]
        at, cells = pointer - (1 << 48), memory.view(kind)

        loaded, expected = np.zeros((2, found.size), kind)
        loops.load(found.runs, width, loaded.view(np.uint8))
        expected[index] = cells[at // width]
        np.testing.assert_array_equal(loaded, expected)

        checks.find_poison(found.runs, table, width, width, flags := np.zeros(found.size, bool))
        np.testing.assert_array_equal(np.flatnonzero(flags), index[unwritten[at]])

        news = [checks.touch(found.runs, table, width, writes) for writes in (False, False, True)]
        assert news == [len(set(at)) * width, 0, len(set(at)) * width]

        checks.mark_chunks(found.runs, table, 1, 128, chunks := np.zeros(BYTES // 128, bool))
        assert set(np.flatnonzero(chunks)) == set(at // 128)

        view = np.array([[-1, 0, 0, 0, 0], [24 * width, 512 * width, 2, 64 * width, 5]])
        inside = np.add.outer(np.add.outer([0, 512], 64 * np.arange(5)), np.arange(24)) * width
        outside = index[~np.isin(at, inside)]
        assert checks.outside_view(found.runs, width, view) == ([*outside, 0][0], len(outside))

        values, expected = rng.integers(0, 100, found.size).astype(kind), cells.copy()
        loops.store(found.runs, width, values.view(np.uint8))
        checks.mark_written(found.runs, table, width, True)
        for element, byte in zip(index, at, strict=True):
            expected[byte // width] = values[element]
        np.testing.assert_array_equal(cells, expected)
        assert set(np.flatnonzero(written)) == set(np.add.outer(at, np.arange(width)).flat)
