"""Cut quantizing and dequantizing into tasks. All tensors are contiguous."""

import math
from collections.abc import Callable
from functools import lru_cache

from workbench.formats.elements import ElementFormat

from ..runtime import Launch, kernel
from ..simd import Access, bits_of
from .blocks import dequantize_blocks, quantize_blocks
from .config import CodecConfig

_MAX_LANES = 8  # Eight nibbles fill the word that `decode` spreads over its lanes.


def plan_quantize(
    dtype: str, element: ElementFormat, blocks: int, block: int, threads: int, config: CodecConfig
) -> Launch:
    """The launch takes `values`, `data`, `scales`, and the scale rule's `threshold`."""
    return _plan(quantize_blocks, dtype, element, blocks, block, threads, config)


def plan_dequantize(
    dtype: str, element: ElementFormat, blocks: int, block: int, threads: int, config: CodecConfig
) -> Launch:
    """The launch takes `values`, `data` and `scales`."""
    return _plan(dequantize_blocks, dtype, element, blocks, block, threads, config)


@lru_cache(maxsize=256)
def _plan(
    body: Callable[..., None],
    dtype: str,
    element: ElementFormat,
    blocks: int,
    block: int,
    threads: int,
    config: CodecConfig,
) -> Launch:
    lanes = min(block, _MAX_LANES, config.isa.vector_bits // bits_of(Access(dtype).compute_dtype))
    loads = min(block, config.elements_per_step) // lanes
    values = Access(dtype, lanes, loads, short_nans=True, isa=config.isa.for_access(dtype))
    per_task = max(1, config.elements_per_task // block)
    chosen = kernel(
        body, values=values, data=Access("uint8"), scales=Access("uint8"), element=element
    )
    return chosen.bind(
        tasks=math.ceil(blocks / per_task),
        threads=threads,
        blocks=blocks,
        blocks_per_task=per_task,
        block=block,
    )
