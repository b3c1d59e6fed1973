"""Find each access to shared memory in a kernel's LLVM IR, with the address that each lane gives.

Triton chooses a swizzle for each change of layout, by rules that differ between releases and
vendors. So the addresses are taken from the code that it has emitted.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.triton_support.barriers import Place, places
from workbench.triton_support.thread_values import (
    NAME,
    SHARED_POINTER,
    Array,
    ThreadValues,
    bytes_of,
)

_WIDEST = 16
_PTX = re.compile(r"\b(ld|st)\.shared\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_MATRIX = re.compile(r"\b(ld|st)matrix\.\S*?\b(m8n8|m16n16|m16n8|m8n16)\.x(\d)")
_COPY = re.compile(r"cp\.async\.c[ag]\.shared.*?\],.*?\],\s*(\w+)")
_TRANSPOSING = re.compile(r"amdgcn\.ds\.read\.tr\d+\.b(\d+)")


class SharedAccess(NamedTuple):
    """One instruction."""

    place: Place
    writes: bool
    lane_bytes: int
    addresses: Array | None
    """They are [warps, lanes], of the lanes that give one. None if they depend on data."""


def shared_accesses(llvm_ir: str, warps: int, lanes: int) -> Iterator[SharedAccess]:
    place_of = places(llvm_ir)
    for function in re.findall(r"^define .*?^}", llvm_ir, re.M | re.S):
        values, plain = ThreadValues(function, warps, lanes), defaultdict(list)
        for line, number in re.findall(r"^\s+(.*addrspace\(3\).*), !dbg !(\d+)", function, re.M):
            if (kind := _kind(line, lanes)) and (pointer := SHARED_POINTER.search(line)):
                (writes, lane_bytes, giving), found = kind, values.of(pointer[1])
                addresses = None if found is None else found.reshape(warps, lanes)[:, :giving]
                if addresses is None or " call " in f" {line}":
                    yield SharedAccess(
                        place_of(number), writes, min(lane_bytes, _WIDEST), addresses
                    )
                else:
                    plain[place_of(number), writes].append((addresses, lane_bytes))
        for (place, writes), accesses in plain.items():
            yield from (SharedAccess(place, writes, *each) for each in _vectorized(accesses))


def _vectorized(accesses: list[tuple[Array, int]]) -> Iterator[tuple[int, Array]]:
    """The back end cuts plain loads and stores into aligned vectors, and joins neighbours."""
    by_size: dict[int, Counter[bytes]] = defaultdict(Counter)
    for addresses, size in accesses:
        piece = math.gcd(size, _WIDEST, int(np.bitwise_or.reduce(addresses, axis=None)))
        by_size[piece].update((addresses + x).tobytes() for x in range(0, size, piece))
    for size in (1, 2, 4, 8, _WIDEST):
        left = by_size[size]
        for key in list(left) if size < _WIDEST else ():
            if not ((addresses := np.frombuffer(key, np.int64)) % (2 * size)).any():
                pairs = min(left[key], left[following := (addresses + size).tobytes()])
                left.subtract({key: pairs, following: pairs})
                by_size[2 * size][key] += pairs
        for key in left.elements():
            yield size, np.frombuffer(key, np.int64).reshape(accesses[0][0].shape)


def _kind(line: str, lanes: int) -> tuple[bool, int, int] | None:
    """Whether an instruction writes, the bytes at each address, and how many lanes give one."""
    if found := _MATRIX.search(line):
        return found[1] == "st", 16, (16 if found[2] == "m16n16" else 8) * int(found[3])
    if found := _PTX.search(line):
        return found[1] == "st", int(found[2] or 1) * int(found[3]) // 8, lanes
    if found := _COPY.search(line):
        return True, int(found[1], 0), lanes
    if found := _TRANSPOSING.search(line):
        return False, int(found[1]) // 8, lanes
    if found := re.match(rf"(?:{NAME} = load|(store)) (.*?)(?:,| {NAME},) ptr addrspace\(3", line):
        return bool(found[1]), bytes_of(found[2]), lanes
    return None
