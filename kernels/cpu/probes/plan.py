"""Launch the probes, a task for each thread."""

from dataclasses import replace
from functools import lru_cache

import torch

from ..runtime import Launch, kernel
from ..simd import BEST_ISA, Access, ByteDot, InstructionSet, bits_of
from .loops import move_bytes, move_tensors, multiply_only

PATTERNS = ("read", "write", "in place", "copy", "streaming write", "streaming copy")
UNITS = ("f32", "f64", "int8")
_CHAINS = 12  # independent sums: more than latency times ports, and fewer than the registers
_LOADS_PER_STEP = 8
_COPY = Access("uint8", BEST_ISA.vector_bits // 8, 1024 // BEST_ISA.vector_bits)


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


def run_copy_loop(out: torch.Tensor, *inputs: torch.Tensor, stream: bool) -> torch.Tensor:
    """Copy one tensor to `out`, or the XOR of two: the least that any operation on them moves."""
    nbytes, step = out.nbytes, _COPY.lanes * _COPY.loads
    for each in (out, *inputs):
        if each.nbytes != nbytes or nbytes % step or not (each.is_cpu and each.is_contiguous()):
            raise ValueError(
                f"Pass contiguous CPU tensors of one size, a multiple of {step} bytes."
            )
    stream = stream and out.data_ptr() % _COPY.lanes == 0
    launch = _copy_loop(nbytes, len(inputs), stream, torch.get_num_threads())
    launch(first=inputs[0], second=inputs[-1], out=out)
    return out


@lru_cache(maxsize=64)
def _copy_loop(nbytes: int, inputs: int, stream: bool, threads: int) -> Launch:
    out = replace(_COPY, stream=stream)
    share = -(-nbytes // (threads * 4096)) * 4096
    chosen = kernel(move_tensors, first=_COPY, second=_COPY, out=out, inputs=inputs)
    return chosen.bind(tasks=threads, threads=threads, share=share, nbytes=nbytes)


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
