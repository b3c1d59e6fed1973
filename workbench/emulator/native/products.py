"""Matrix products in vectors: a chain of fused multiply-adds, and a tensor core's usual case.

A task is one matrix. Each operand is [matrices, rows, columns] and contiguous, and one with fewer
matrices than the result repeats. The rows are a multiple of `ROWS`, and the columns of `COLUMNS`.
"""

from workbench.emulator.native.tensor_core import ZERO_EXPONENT
from workbench.kernels.cpu.simd import (
    Pointer,
    Scalar,
    Vector,
    full,
    inline,
    load,
    maximum,
    minimum,
    read,
    reduce_max,
    stack,
    step_of,
    store,
    where,
    write,
)

ROWS, COLUMNS = 4, 16

_LOW, _HIGH = 127 - 100 << 23, 127 + 100 << 23  # The bits of 2^-100 and of 2^100.
_EXPONENT, _MAGNITUDE, _SIGN = 0xFF << 23, 2**31 - 1, -(2**31)
_SAFE_SUM = 2**31 - 2**27  # The accumulator's term can be added to it without wrapping.


def chain(
    task: int,
    scratch: Pointer,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    out: Pointer,
    first_task: int,
    a_count: int,
    b_count: int,
    c_count: int,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """Start from c, and add each product in turn, with one rounding."""
    task += first_task
    left, right = a + task % a_count * rows * depth, b + task % b_count * depth * columns
    start, result = c + task % c_count * rows * columns, out + task * rows * columns
    for column in range(0, columns, step_of(b)):
        for row in range(0, rows, ROWS):
            sums = _load_rows(start + (row * columns + column), columns, ROWS)
            for k in range(depth):
                factors = _splat_rows(left + (row * depth + k), depth, ROWS)
                sums = _fused(factors, load(right, k * columns + column), sums)
            _store_rows(result + (row * columns + column), columns, sums)


@inline
def _load_rows(x: Pointer, stride: Scalar, count: int) -> Vector:
    """A register for each row."""
    return stack([load(x, stride * row) for row in range(count)])


@inline
def _splat_rows(x: Pointer, stride: Scalar, count: int) -> Vector:
    """A register for each row, filled with that row's first element."""
    return stack([full(x, read(x, stride * row)) for row in range(count)])


@inline
def _store_rows(x: Pointer, stride: Scalar, values: Vector) -> None:
    for row, register in enumerate(values.split()):
        store(x, stride * row, register)


@inline
def _fused(x: Vector, y: Vector, z: Vector) -> Vector:
    return x.intrinsic(f"llvm.fma.{x.suffix}", x.like(y), z)


def cut_sums(
    task: int,
    scratch: Pointer,
    a: Pointer,
    b: Pointer,
    c: Pointer,
    out: Pointer,
    first_task: int,
    a_count: int,
    b_count: int,
    c_count: int,
    rows: int,
    columns: int,
    depth: int,
    unusual: Pointer,
    a_least: int,
    b_least: int,
    group: int,
    fraction_bits: int,
    result_bits: int,
) -> None:
    """What tensor_core.py computes in f64, in f32 and int32. `unusual` says where that fails.

    A product of two numbers of 12 bits is exact in f32, unless it leaves f32's range. While a
    group's largest exponent is within ±100 none overflows, and one that underflows is cut to 0
    anyway. The cut terms are integers, and the caller has seen to it that their sum fits int32.
    """
    task += first_task
    left, right = a + task % a_count * rows * depth, b + task % b_count * depth * columns
    start, result = c + task % c_count * rows * columns, out + task * rows * columns
    of_left, of_right = _exponent_tables(scratch, rows * depth)
    doubts = _zeros(load(a, 0))
    for index in range(0, rows * depth, COLUMNS):
        doubts |= _note_exponents(load(left, index), a_least, of_left + index)
    for index in range(0, depth * columns, COLUMNS):
        doubts |= _note_exponents(load(right, index), b_least, of_right + index)

    highest, lowest, widest = _zeros(doubts), _zeros(doubts) + _LOW, _zeros(doubts)
    for column in range(0, columns, COLUMNS):
        for row in range(0, rows, 2):
            first = sums = _load_rows(start + (row * columns + column), columns, 2)
            for begin in range(0, depth, group):
                end, largest = min(begin + group, depth), _no_exponents(sums)
                for k in range(begin, end):
                    own = _splat_rows(of_left + (row * depth + k), depth, 2)
                    largest = _raised(largest, own, load(of_right, k * columns + column))
                sizes, total = _sizes(largest, sums), _zeros(sums)
                highest, lowest = _highest(highest, sizes), _lowest_above_zero(lowest, sizes)
                scales = _scales(sizes, fraction_bits)
                for k in range(begin, end):
                    factors = _splat_rows(left + (row * depth + k), depth, 2)
                    total += _cut(factors * load(right, k * columns + column) * scales)
                widest = _highest(widest, abs(total))
                sums = _rounded(total + _cut(sums * scales), scales, result_bits)
            doubts |= _any_row(_is_minus_zero(first) & (sums == 0))
            _store_rows(result + (row * columns + column), columns, sums)
    doubts |= _any_row((highest > _HIGH) | (lowest < _LOW) | (widest > _SAFE_SUM))
    write(unusual, task, reduce_max(doubts) != 0)


@inline
def _exponent_tables(scratch: Pointer, size_of_a: Scalar) -> tuple[Pointer, Pointer]:
    """A's exponents are each held twice, since a pair of int16 is quicker to splat than one."""
    return scratch.cast("int32", COLUMNS // 2), (scratch + 4 * size_of_a).cast("int16", COLUMNS)


@inline
def _zeros(like: Vector) -> Vector:
    return like.view("int32").like(0)


@inline
def _no_exponents(like: Vector) -> Vector:
    return like.view("int32").astype("int16").like(ZERO_EXPONENT)


@inline
def _note_exponents(values: Vector, least: Scalar, table: Pointer) -> Vector:
    """The result is positive for a value that is not finite, or has more than 12 bits."""
    magnitudes = values.view("int32") & _MAGNITUDE
    exponents = where(magnitudes == 0, ZERO_EXPONENT, maximum((magnitudes >> 23) - 127, least))
    if table.access.dtype == "int16":
        store(table, 0, exponents.astype("int16"))
    else:
        store(table.cast("int32", COLUMNS), 0, exponents << 16 | exponents & 0xFFFF)
    return where(exponents > 127, 1, values.view("int32") & 0xFFF)


@inline
def _raised(largest: Vector, pairs: Vector, exponents: Vector) -> Vector:
    return maximum(largest, pairs.view("int16") + exponents)


@inline
def _sizes(largest: Vector, sums: Vector) -> Vector:
    """The bits of an f32 that has the group's largest exponent, or 0 if all its terms are 0."""
    floor = maximum(minimum(largest - ZERO_EXPONENT // 2, 1), 0)
    fields = maximum(minimum(largest + 127, 255), floor)
    return maximum(fields.astype("int32") << 23, sums.view("int32") & _MAGNITUDE)


@inline
def _highest(so_far: Vector, values: Vector) -> Vector:
    return maximum(so_far, values.fold(maximum))


@inline
def _lowest_above_zero(so_far: Vector, values: Vector) -> Vector:
    """It gives one less than that, which takes 0 round to the top."""
    return minimum(so_far.view("uint32"), (values - 1).view("uint32").fold(minimum)).view("int32")


@inline
def _scales(sizes: Vector, fraction_bits: Scalar) -> Vector:
    """The power of two that makes integers of the bits that a group keeps."""
    exponents = maximum(sizes & _EXPONENT, _LOW).view("uint32")
    return (exponents.like(fraction_bits + 254 << 23) - exponents).view("float32")


@inline
def _cut(terms: Vector) -> Vector:
    """Out of range the result is any integer. That happens only where there is a doubt."""
    return terms.astype("int32")


@inline
def _rounded(total: Vector, scales: Vector, result_bits: Scalar) -> Vector:
    """Round toward zero. With the bit below the first 24 cleared, rounding to nearest does so."""
    size = abs(total)
    bits = (size & ~(size >> 24)).astype("float32").view("int32")
    kept: Vector = bits & result_bits.like(-1) << 23 - result_bits | total & _SIGN
    return kept.view("float32") * ((254 << 23) - scales.view("int32")).view("float32")


@inline
def _is_minus_zero(values: Vector) -> Vector:
    return values.view("int32") == _SIGN


@inline
def _any_row(flags: Vector) -> Vector:
    return flags.fold(lambda x, y: x | y).astype("int32")
