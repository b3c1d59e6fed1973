"""Launch the probes, a task for each thread."""

import torch

from ..runtime import kernel
from ..simd import BEST_ISA, Access, ByteDot, InstructionSet, bits_of
from .loops import move_bytes, multiply_only

PATTERNS = ("read", "write", "in place", "copy", "streaming write", "streaming copy")
UNITS = ("f32", "f64", "int8")
_CHAINS = 12  # independent sums: more than latency times ports, and fewer than the registers
_LOADS_PER_STEP = 8


def run_memory_probe(
    pattern: str,
    memory: torch.Tensor,
    share: int,
    passes: int,
    threads: int,
    isa: InstructionSet = BEST_ISA,
) -> int:
    """Each thread passes over its own `share` bytes, a multiple of 4096. Returns bytes moved."""
    stream = pattern.startswith("streaming")
    access = Access("uint8", isa.vector_bits // 8, _LOADS_PER_STEP, stream=stream, isa=isa)
    span = share // 2 if pattern.endswith("copy") else share
    launch = kernel(move_bytes, memory=access, pattern=pattern).bind(tasks=threads, threads=threads)
    launch(memory=memory, share=share, span=span, passes=passes)
    return threads * passes * share * (2 if pattern == "in place" else 1)


def run_arithmetic_probe(
    unit: str, memory: torch.Tensor, iterations: int, threads: int, isa: InstructionSet = BEST_ISA
) -> int:
    """`memory` holds 4096 bytes of zeros. Returns the operations done."""
    dtype = {"f32": "float32", "f64": "float64", "int8": "int32"}[unit]
    lanes = isa.vector_bits // bits_of(dtype)
    chosen = kernel(multiply_only, memory=Access(dtype, lanes, _CHAINS, isa=isa), dot=ByteDot(isa))
    chosen.bind(tasks=threads, threads=threads)(memory=memory, iterations=iterations)
    products = 4 * lanes * (_CHAINS - 1) if unit == "int8" else lanes * _CHAINS
    return 2 * products * iterations * threads
