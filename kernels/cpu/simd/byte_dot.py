"""Dot products of bytes and of int16, and table look-ups, by each CPU's own instructions.

Every method works on int32 lanes of four bytes, or of two int16.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .arithmetic import opaque, where
from .isa import InstructionSet
from .vector import Vector

_MADDUBS = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
_MADD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_SHUFFLE = {128: "ssse3.pshuf.b.128", 256: "avx2.pshuf.b", 512: "avx512.pshuf.b.512"}


@dataclass(frozen=True)
class ByteDot:
    """A way to multiply bytes from 0 to 127 by signed bytes, and add them up.

    "vnni" takes the first up to 255, and so does "maddubs" while two products fit an int16.
    "maddubs" and "portable" keep a lane's sum as two int16 halves, until `finish`.
    """

    isa: InstructionSet

    @property
    def method(self) -> str:
        return self.isa.byte_dot

    @property
    def bits(self) -> int:
        return self.isa.vector_bits

    @property
    def lanes(self) -> int:
        return self.bits // 32

    @property
    def _in_halves(self) -> bool:
        return self.method in ("maddubs", "portable")

    def add(self, sums: Vector, unsigned: Vector, signed: Vector) -> Vector:
        """Add to each lane the four products of its bytes."""
        if self.method == "vnni":
            return sums.intrinsic(f"llvm.x86.avx512.vpdpbusd.{self.bits}", unsigned, signed)
        if self.method == "sdot":
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
            return sums.intrinsic(name, unsigned.view("int8"), signed.view("int8"))
        if self.method == "portable":
            left, right = unsigned.view("int16"), signed.view("int16")
            pairs = (left & 0xFF) * (right << 8 >> 8) + (left >> 8) * (right >> 8)
            return (sums.view("int16") + pairs).view("int32")
        name = f"llvm.x86.{_MADDUBS[self.bits]}"
        pairs = unsigned.view("int8").intrinsic(name, signed.view("int8"), dtype="int16")
        # Left alone, LLVM does all the multiplications first, and spills their results.
        return opaque(sums.view("int16") + pairs).view("int32")

    def add_words(self, sums: Vector, first: Vector, second: Vector) -> Vector:
        """Add to each lane, as a plain int32, the two products of its int16 halves."""
        if self.method == "vnni":
            return sums.intrinsic(f"llvm.x86.avx512.vpdpwssd.{self.bits}", first, second)
        if self.method == "maddubs":
            name = f"llvm.x86.{_MADD[self.bits]}"
            pairs = first.view("int16").intrinsic(name, second.view("int16"), dtype="int32")
            return opaque(sums + pairs)
        return sums + (first << 16 >> 16) * (second << 16 >> 16) + (first >> 16) * (second >> 16)

    def negate(self, sums: Vector) -> Vector:
        return (-sums.view("int16")).view("int32") if self._in_halves else -sums

    def multiplier(self, shift: Vector) -> Vector:
        """What makes `finish` multiply by 2^shift, for a shift of at most 14."""
        return shift.like(0x10001) << shift if self.method == "maddubs" else shift

    def finish(self, sums: Vector, multiplier: Vector) -> Vector:
        """The sums as plain int32, scaled as `multiplier` says."""
        if self.method == "maddubs":
            name = f"llvm.x86.{_MADD[self.bits]}"
            return sums.view("int16").intrinsic(name, multiplier.view("int16"), dtype="int32")
        return ((sums << 16 >> 16) + (sums >> 16) if self._in_halves else sums) << multiplier

    def look_up(self, table: Sequence[int], indices: Vector) -> Vector:
        """`table[index]` for bytes from 0 to 15."""
        repeated = indices.like(list(table) * (indices.lanes // 16))
        if self.method == "sdot":
            return repeated.intrinsic("llvm.aarch64.neon.tbl1.v16i8", indices)
        if self.method != "portable":
            return repeated.intrinsic(f"llvm.x86.{_SHUFFLE[8 * indices.lanes]}", indices)
        choices = [indices.like(entry) for entry in table]
        for bit in (1, 2, 4, 8):
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [where(indices & bit == 0, low, high) for low, high in pairs]
        return choices[0]
