import functools
import itertools
import math

import pytest

from workbench import lanes


@pytest.mark.parametrize(
    ("source", "result", "per_lane", "mlir", "rule", "exact", "verdict"),
    [
        ((4096,), (32, 4, 32), (1, 1, 4), (4,), 3, (4,), "right"),
        ((128,), (4, 4, 8), (1, 2, 4), (8,), 3, None, "wrong elements"),
        ((32, 4), (4, 4, 8), (2, 4, 8), None, 5, (16, 4), "declined"),
        ((32, 4, 32), (4096,), (4,), (1, 1, 4), 2, (1, 1, 4), "right"),
        ((1,), (1, 1), (1, 1), (1,), 3, (1,), "right"),
        ((1, 96), (1, 2, 48), (1, 1, 3), (1, 3), 4, (1, 3), "right"),
        ((8,), (2, 4), (2, 2), (4,), 3, None, "wrong elements"),
        ((4, 8), (8, 4), (4, 4), (4, 4), 1, (2, 8), "wrong elements"),
        ((4, 2), (8,), (4,), (1, 4), 2, (2, 2), "invalid shape"),
        ((), (1,), (1,), (), 4, (), "right"),
    ],
)
def test_known_casts(source, result, per_lane, mlir, rule, exact, verdict):
    cast = lanes.shape_cast(source, result, per_lane)
    assert (cast.mlir, cast.rule, cast.exact, cast.verdict) == (mlir, rule, exact, verdict)


def test_mlirs_spelling_and_the_lane_that_shows_the_fault():
    cast = lanes.shape_cast("vector<128xf32>", "vector<4x4x8xf32>", "vector<1x2x4xf32>")
    assert cast == lanes.shape_cast(128, "4x4x8", (1, 2, 4))
    assert "Lane 0 needs 0–3, 8–11 and gets 0–7" in repr(cast)


def divisors(number):
    return [d for d in range(1, number + 1) if number % d == 0]


@functools.cache
def dealt(shape, per_lane):
    """What each lane holds, found by asking each element in turn where it belongs."""
    held = {}
    for element, index in enumerate(itertools.product(*map(range, shape))):
        block = tuple(i // size for i, size in zip(index, per_lane, strict=True))
        held.setdefault(block, []).append(element)
    return [tuple(held[block]) for block in sorted(held)]


@pytest.mark.parametrize("size", [*range(1, 13), 16])
def test_all_small_casts_against_brute_force(size):
    shapes = [
        shape
        for rank in (1, 2, 3)
        for shape in itertools.product(divisors(size), repeat=rank)
        if math.prod(shape) == size
    ]
    shares = {shape: list(itertools.product(*map(divisors, shape))) for shape in shapes}
    for source, result in itertools.product(shapes, repeat=2):
        for per_lane in shares[result]:
            needs = dealt(result, per_lane)
            right = [share for share in shares[source] if dealt(source, share) == needs]
            cast = lanes.shape_cast(source, result, per_lane)
            assert right == ([] if cast.exact is None else [cast.exact])
            assert (cast.witness is None) == (cast.mlir == cast.exact)
            assert (cast.verdict in ("right", "wrong elements")) == (cast.mlir in shares[source])
            if cast.verdict == "wrong elements":
                lane, needed, got = cast.witness
                assert needs[lane] == needed != got == dealt(source, cast.mlir)[lane]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((8,), (3, 3), (1, 1)), "keep their number"),
        (((8,), (2, 4), (2, 3)), "does not divide"),
        (("vector<8xf32>", "vector<2x4xf16>", (1, 1)), "f16 and f32"),
        (((2**40,), (2**20, 2**20), (1, 4)), "past the limit"),
    ],
)
def test_refusals(shapes, message):
    with pytest.raises(ValueError, match=message):
        lanes.shape_cast(*shapes)
