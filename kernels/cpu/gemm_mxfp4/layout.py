"""How the GEMM's operands are packed.

A *group* is 32 elements along K. A *subgroup* is the part of a group that shares one pair of
scales: all of it, unless a block is smaller. A *chunk* is a run of subgroups. A *quad* is an int32
that holds four elements, a byte each. The low nibbles of a group's four source words make quads 0
to 3, and the high nibbles quads 4 to 7; A and B agree, so that order does not matter.

A *tile* of the output is a few rows by a *panel* of columns, with a column in each vector lane.
With 4 rows and 16 columns:

    packed A, one group of a tile            packed B, one subgroup of a panel
    (bytes are 2 * value + offset)           (bytes are 2 * value; 0 outside the subgroup)

    row 0 | q0 q1 q2 q3 q4 q5 q6 q7 |                     column 0  1  2 ... 15
    row 1 | q0 q1 q2 q3 q4 q5 q6 q7 |        quad 0           | q0 q0 q0 ... q0 |
    row 2 | q0 q1 q2 q3 q4 q5 q6 q7 |        ...              |       ...       |
    row 3 | q0 q1 q2 q3 q4 q5 q6 q7 |        quad 7           | q7 q7 q7 ... q7 |
                                             start of the sum | -offset * bytes |
    A's shifts, one subgroup: | 4 int32 |    multiplier       | B's shift       |

Each quad of A is broadcast and multiplied into the same quad of every column. x86 multiplies
unsigned bytes by signed ones, hence A's offset, which the start of the sum cancels. In a folded
tile of A, or a folded panel of B, each 2 * value is shifted already, and the stated shifts are 0.

All of A is packed beforehand, in the order in which it is read: by strip, chunk, tile and group.
B is packed into a thread's scratch, one chunk of one panel at a time.
"""

from dataclasses import dataclass

from ..simd import ByteDot, Pointer, compiled, inline

GROUP, GROUP_BYTES = 32, 16
QUADS = GROUP // 4
START_ROW, MULTIPLIER_ROW = QUADS, QUADS + 1
"""The rows of packed B that follow its quads."""
MAX_B_SHIFT = 14
"""For int32 sums, since B's shift is applied as an int16 factor."""
EACH_BYTE = 0x01010101
_MAX_FOLD = 3


@dataclass(frozen=True)
class Tile:
    """The part of a config that is compiled in."""

    dot: ByteDot
    table: tuple[int, ...]
    """Each code's value as an integer."""
    rows: int
    registers: int
    shifted_rows: int
    chunk_subgroups: int

    @property
    def columns(self) -> int:
        return self.registers * self.dot.lanes

    @property
    def a_words(self) -> int:
        """int32 words of packed A in one group."""
        return self.rows * QUADS

    @property
    def b_words(self) -> int:
        """int32 words of packed B in one subgroup."""
        return (MULTIPLIER_ROW + 1) * self.columns

    @property
    def a_fold(self) -> int:
        """The largest shift that A's bytes can take. The other methods need them below 128."""
        return _MAX_FOLD if self.dot.method in ("vnni", "maddubs") else 0

    @property
    def b_fold(self) -> int:
        """`pmaddubsw` would saturate if both sides were shifted."""
        return _MAX_FOLD if self.dot.method == "vnni" else 0

    @property
    def largest(self) -> int:
        return max(self.table)

    @property
    def a_offset(self) -> int:
        """Added to A's bytes, to make them unsigned."""
        return self.largest << self.a_fold


@inline
def by_rows(memory: Pointer, dtype: str, tile: Tile) -> Pointer:
    """`memory`, where one step is one row of a tile."""
    return memory.cast(dtype, tile.dot.lanes, tile.registers)


@inline
def by_tiles(memory: Pointer, dtype: str, tile: Tile) -> Pointer:
    """`memory`, where one step is a whole tile."""
    return memory.cast(dtype, tile.dot.lanes, tile.rows * tile.registers)


@inline
def by_shifted_rows(memory: Pointer, tile: Tile) -> Pointer:
    return memory.cast("float64", tile.dot.lanes, tile.shifted_rows * tile.registers)


@compiled
def chunk_start(chunk: int, index: int, tiles: int, subgroups: int, tile: Tile) -> int:
    """Where one strip of packed A holds tile `index` from subgroup `chunk` on, in subgroups."""
    return chunk * tiles + index * min(tile.chunk_subgroups, subgroups - chunk)
