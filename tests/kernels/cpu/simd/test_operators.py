"""Vectors' operators and arithmetic against NumPy."""

import operator

import numpy as np
import pytest
from numba.core.errors import TypingError

from tests.simd_harness import apply, run
from workbench.kernels.cpu import simd
from workbench.kernels.cpu.simd import Access, Pointer, astype, load, step_of, store

COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
INTEGER = ["add", "sub", "mul", "and_", "or_", "xor", "lshift", "rshift", *COMPARISONS]
OPERATORS = {
    "float32": ["add", "sub", "mul", "truediv", *COMPARISONS],
    "int32": INTEGER,
    "uint8": INTEGER,
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of inf and NaN


def operands(dtype):
    """Every pair of eight values, which take in the dtype's edges."""
    if np.dtype(dtype).kind == "f":
        values = [0, -0.0, 1, -2.5, 1e30, np.inf, -np.inf, np.nan]
    else:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 7, 100, info.max, info.min, info.min + 3 or 200]
    return np.repeat(np.array(values, dtype), 8), np.tile(np.array(values, dtype), 8)


def assert_same(result, expected):
    np.testing.assert_array_equal(result, np.broadcast_to(expected, result.shape))


@pytest.mark.parametrize(
    ("dtype", "name"), [(dtype, name) for dtype, names in OPERATORS.items() for name in names]
)
def test_binary_operators_with_a_constant_on_either_side(dtype, name):
    (a, b), function = operands(dtype), getattr(operator, name)
    b = b & 7 if "shift" in name else b
    for form in (function, lambda a, b: function(a, 2), lambda a, b: function(7, b)):
        assert_same(apply(form, a, b), form(a, b))


def all_operators(task: int, scratch: Pointer, a: Pointer, b: Pointer, out: Pointer):
    x, y, step = load(a, 0), load(b, 0), step_of(a)
    mixed = ((x + y) * (3 - y) ^ (x & 6) | (1 << (y & 3))) >> 1
    mixed -= abs(-x) + ~y
    mixed ^= task + 5
    store(out, 0, mixed)
    store(out + 2 * step - step, 0, astype((x == y) | (x != 7) & (x <= y) ^ (y < 2), "int32"))
    store(out, 2 * step, astype((x >= 1) & ~(x < y) & (astype(x, "float32") / 2 > 1), "int32"))


def test_numba_code_has_the_same_operators():
    (x, y), out = operands("int32"), np.zeros((3, 64), np.int32)
    accesses = dict.fromkeys(("a", "b", "out"), Access("int32", 8, 8))
    run(all_operators, 1, accesses, {"a": x, "b": y, "out": out})
    mixed = ((x + y) * (3 - y) ^ (x & 6) | (1 << (y & 3))) >> 1
    assert_same(out[0], (mixed - (abs(-x) + ~y)) ^ 5)
    assert_same(out[1], (x == y) | (x != 7) & (x <= y) ^ (y < 2))
    assert_same(out[2], (x >= 1) & ~(x < y) & (x / 2 > 1))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda a, b: -a, lambda a, b: -a),
        (lambda a, b: abs(a), lambda a, b: abs(a)),
        (simd.copysign, np.copysign),
        (simd.maximum, lambda a, b: np.where(a > b, a, b)),
        (simd.minimum, lambda a, b: np.where(a < b, a, b)),
        (lambda a, b: simd.multiply_add(a, 2, b), lambda a, b: a * 2 + b),
        (lambda a, b: simd.where(a < b, a, 5), lambda a, b: np.where(a < b, a, 5)),
        (lambda a, b: np.float32(3) - a, lambda a, b: 3 - a),
    ],
)
def test_functions_of_floats(ours, theirs):
    a, b = operands("float32")
    result, expected = apply(ours, a, b), theirs(a, b)
    assert_same(result, expected)
    assert_same(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize(
    ("source", "target", "values"),
    [
        ("float32", "uint32", [3e9, 0.9]),
        ("float64", "int32", [-2.9, 2**31 - 1]),
        ("uint32", "float64", [2**32 - 1, 1]),
        ("int8", "int64", [-128, 127]),
        ("uint8", "int32", [255, 128]),
        ("int32", "uint8", [-1, 256]),
        ("int32", "bool", [2, 0]),
        ("float32", "bool", [np.nan, -0.0]),
    ],
)
def test_conversions(source, target, values):
    a = np.array(values * 4, source)
    result = apply(lambda a, _: a.astype(target), a, dtype=target.replace("bool", "uint8"))
    assert_same(result, a.astype(target))


@pytest.mark.parametrize(("lanes", "loads"), [(1, 1), (6, 1), (7, 3), (8, 4), (4, 5)])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions_count_every_lane(name, lanes, loads):
    step = lanes * loads
    rows = (np.eye(step) * (-100 if name == "min" else 100) + np.arange(step)).astype(np.int32)
    reduce = getattr(simd, f"reduce_{name}")
    result = apply(lambda a, _: reduce(a), rows.ravel(), lanes=lanes, loads=loads)
    assert_same(result[::step], getattr(np, name)(rows, axis=1))


def test_an_integer_scalar_and_a_float_scalar_make_a_float():
    a, b = np.full(8, 10, np.int32), np.full(8, 1.5)
    assert_same(apply(lambda a, b: simd.reduce_max(a) * simd.reduce_max(b), a, b, dtype="f8"), 15)


def test_powers_of_two():
    exponents = np.array([-1022, -127, -1, 0, 1, 52, 128, 1023], np.int32)
    assert_same(apply(lambda a, _: simd.power_of_two(a), exponents, dtype="f8"), 2.0**exponents)


MISTAKES = {
    "no truth value": lambda i, f: i if i > 0 else -i,
    "1.5 does not mix with int32": lambda i, f: i * 1.5,
    "float32 scalar does not mix": lambda i, f: i * simd.reduce_max(f),
    "float32 x 4 lanes x 2. does not mix": lambda i, f: i + f,
    "uint32 x 4 lanes x 2. does not mix": lambda i, f: i < i.view("uint32"),
    "2147483648 does not fit": lambda i, f: i < 2**31,
    "-1 does not fit": lambda i, f: i.view("uint32") > -1,
    "by 32 is undefined": lambda i, f: i << 32,
    "/ does not take int32": lambda i, f: i / 2,
    "& does not take float32": lambda i, f: f & f,
    "does not take bool": lambda i, f: (i > 0) + (i > 1),
    "No vector holds bfloat16": lambda i, f: f.astype("bfloat16"),
    "pass a comparison": lambda i, f: simd.where(i, i, 0),
    "does not have the shape": lambda i, f: i + i.shuffle([0, 1]),
    "differ in dtype": lambda i, f: simd.stack([i, f]),
    "is not one step": lambda i, f: simd.stack([i, i]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_right_is_refused(message):
    with pytest.raises((TypeError, ValueError, TypingError), match=message):
        apply(MISTAKES[message], np.ones(8, np.int32), np.ones(8, np.float32))


def branch_on_a_vector(task: int, scratch: Pointer, x: Pointer):
    if load(x, 0) > 0:
        store(x, 0, load(x, 0) + 1)


def scale_integers(task: int, scratch: Pointer, x: Pointer):
    store(x, 0, load(x, 0) * 1.5)


@pytest.mark.parametrize(
    ("body", "message"), [(branch_on_a_vector, "bool"), (scale_integers, "does not mix")]
)
def test_numba_code_is_refused_too(body, message):
    with pytest.raises((TypeError, TypingError), match=message):
        run(body, 1, {"x": Access("int32", 4)}, {"x": np.ones(4, np.int32)})


def is_none(task: int, scratch: Pointer, x: Pointer, option: object):
    simd.write(x, 0, 1 if option is None else 2)


def is_true(task: int, scratch: Pointer, x: Pointer, option: object):
    simd.write(x, 0, 1 if option is True else 2)


def test_is_on_a_constant_is_right_or_refused():
    accesses, x = {"x": Access("int32")}, np.zeros(1, np.int32)
    for option, expected in ((None, 1), ("relu", 2)):
        run(is_none, 1, accesses, {"x": x}, option=option)
        assert x[0] == expected
    with pytest.raises(TypeError, match="cannot see a constant's value"):
        run(is_true, 1, accesses, {"x": x}, option=True)
