"""The GEMM's tile: how its operands are packed, and the products of one step.

Twice an E2M1 value is an integer from -12 to 12, so a block's dot product is an exact small
integer. A *group* is 32 elements along K. A *step* is the part of a group that shares one pair of
scales: all of it, unless a block is smaller, and then B's other elements are packed as zeros.

Scales become *shifts*: a block's scale byte less the smallest in its row.
"""

from dataclasses import dataclass

from ..simd import (
    ByteDot,
    Pointer,
    Scalar,
    Vector,
    full,
    inline,
    load,
    maximum,
    minimum,
    multiply_add,
    opaque,
    power_of_two,
    prefetch,
    read,
    stack,
    store,
)

ROWS = 4
REGISTERS = 2
"""A tile is ROWS rows of REGISTERS vectors; a lane is an output column."""
GROUP, GROUP_BYTES = 32, 16
QUADS = GROUP // 4
A_WORDS = ROWS * QUADS
"""Of packed A, for a group."""
B_VECTORS = QUADS + 2
"""Of packed B, for a step: its quads, the start of its sums, and its weight."""
CHUNK_STEPS = 32
"""A panel of B is packed this many steps at a time, which fit L1."""
MAX_B_SHIFT = 14
"""For int32 sums, since B's shift is applied as an int16 factor."""


@dataclass(frozen=True)
class Method:
    dot: ByteDot
    table: tuple[int, ...]
    """Each code's value as an integer."""

    @property
    def columns(self) -> int:
        return REGISTERS * self.dot.lanes

    @property
    def offset(self) -> int:
        """Added to A, since x86 multiplies unsigned bytes by signed ones."""
        return max(self.table)


@inline
def columns_of(method: Method) -> int:
    return method.columns


@inline
def tile_row(memory: Pointer, dtype: str, method: Method) -> Pointer:
    """`memory`, read a row of a tile at a time."""
    return memory.cast(dtype, method.dot.lanes, REGISTERS)


@inline
def whole_tile(memory: Pointer, dtype: str, method: Method) -> Pointer:
    return memory.cast(dtype, method.dot.lanes, ROWS * REGISTERS)


@inline
def shift_of(scale: Vector, base: Vector, spread: Vector) -> Vector:
    """Clamped, for the blocks that do not count: those of zeros, and those in a NaN row."""
    return minimum(maximum(scale.astype(base.dtype) - base, 0), spread)


def _integers(words: Vector, mask: Scalar, method: Method, offset: int = 0) -> list[Vector]:
    """The low nibbles and the high ones. A and B both take them in this order."""
    table = [value + offset for value in method.table]
    nibbles = [(words >> shift & (mask >> shift & 0x0F0F0F0F)).view("int8") for shift in (0, 4)]
    return [method.dot.look_up(table, each).view("int32") for each in nibbles]


@inline
def pack_a_group(packed: Pointer, data: Pointer, method: Method) -> None:
    words = load(data.cast("int32", 4), 0)
    store(packed.cast("int32", 4, 2), 0, stack(_integers(words, -1, method, method.offset)))


def _interleave(first: Vector, second: Vector, run: int) -> list[Vector]:
    """Runs of `run` words from each in turn, within every 128 bits: the low half, and the high."""
    lanes = first.lanes
    pattern = [0, lanes, 1, lanes + 1] if run == 1 else [0, 1, lanes, lanes + 1]
    return [
        first.shuffle([at + half + pick for at in range(0, lanes, 4) for pick in pattern], second)
        for half in (0, 2)
    ]


def _transposed_words(data: Pointer, row_bytes: Scalar, last: Scalar, lanes: int) -> list[Vector]:
    """A group's four words, each as a vector over the panel's columns."""

    def every_fourth(first: int) -> Vector:
        starts = [minimum(col, last) * row_bytes for col in range(first, first + lanes, 4)]
        return stack([load((data + start).cast("int32", 4), 0) for start in starts]).joined()

    starts = range(0, REGISTERS * lanes, lanes)
    a, b, c, d = (stack([every_fourth(start + col) for start in starts]) for col in range(4))
    halves = zip(_interleave(a, b, 1), _interleave(c, d, 1), strict=True)
    return [word for first, second in halves for word in _interleave(first, second, 2)]


@inline
def pack_b_step(
    packed: Pointer,
    data: Pointer,
    row_bytes: Scalar,
    last_column: Scalar,
    masks: Pointer,
    shifts: Vector,
    method: Method,
) -> None:
    dot, columns = method.dot, method.columns
    excess = full(packed, 0)
    for index, words in enumerate(_transposed_words(data, row_bytes, last_column, dot.lanes)):
        for half, quad in enumerate(_integers(words, read(masks, index), method)):
            store(packed, (4 * half + index) * columns, quad)
            excess = dot.add(excess, quad.like(method.offset * 0x01010101), quad)
    # The sums start below zero by what A's offset will add.
    store(packed, QUADS * columns, dot.negate(excess))
    store(packed, (QUADS + 1) * columns, dot.multiplier(minimum(shifts, MAX_B_SHIFT)))


@inline
def prefetch_b_step(data: Pointer, group: Scalar, method: Method) -> None:
    """A panel is read across its rows, which no hardware prefetcher follows."""
    step_bytes = method.columns * GROUP_BYTES
    prefetch(data.cast("uint8", step_bytes), group * step_bytes)


def _sums(a: Pointer, b: Pointer, rows: int, method: Method) -> list[Vector]:
    sums = [load(b, QUADS * method.columns)] * rows
    for quad in range(QUADS):
        columns = load(b, quad * method.columns)
        for row in range(rows):
            same_in_each_lane = columns.like(load(a, row * QUADS + quad).lane(0))
            sums[row] = method.dot.add(sums[row], same_in_each_lane, columns)
    return sums


@inline
def add_shifted(
    totals: Vector, a: Pointer, a_shifts: Pointer, b: Pointer, method: Method
) -> Vector:
    """Add a step's products, with both shifts applied, to as many rows as `totals` has."""
    sums = _sums(a, b, len(totals.registers) // REGISTERS, method)
    weight, rows = load(b, (QUADS + 1) * method.columns), []
    for row, each in enumerate(sums):
        # A shift by a vector is one operation, and one by a scalar is two.
        shift = opaque(load(a_shifts, row).lane(0).splat(each.lanes))
        rows.append(method.dot.finish(each, weight) << shift)
    return totals + stack(rows)


@inline
def products(a: Pointer, b: Pointer, method: Method) -> Vector:
    sums = stack(_sums(a, b, ROWS, method))
    return method.dot.finish(sums, method.dot.multiplier(sums.like(0)))


@inline
def add_scaled(sums: Pointer, dots: Vector, a_shifts: Pointer, b_shifts: Vector) -> None:
    """Add a step's products to a tile's float64 sums. A's shift is added to B's exponent."""
    columns, registers = REGISTERS * dots.lanes, dots.split()
    b_factors = power_of_two(b_shifts)
    for row in range(ROWS):
        factors = (b_factors.view("int64") + (read(a_shifts, row) << 52)).view("float64")
        terms = stack(registers[row * REGISTERS : (row + 1) * REGISTERS]).astype("float64")
        store(sums, row * columns, multiply_add(terms, factors, load(sums, row * columns)))
