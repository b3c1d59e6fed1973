"""Cut quantizing and dequantizing into tasks. All tensors are contiguous."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.formats.blocks import BlockFormat
from workbench.formats.scales import RECIPES, SCALE_RULES

from ..runtime import Launch, kernel
from ..simd import Access, bits_of
from .config import CodecConfig
from .dequantize import dequantize_blocks
from .quantize import quantize_by_recipe, quantize_by_rule

_MAX_LANES = 8
_F64 = Access("float64")


@lru_cache(maxsize=256)
def plan_quantize(
    dtype: str,
    format: BlockFormat,
    rule: str,
    blocks: int,
    block: int,
    threads: int,
    config: CodecConfig,
) -> Launch:
    """The launch takes `values`, `data` and `scales`, and `tensor_scale` if the format has one."""
    pointers, tasks = _pointers(dtype, block, config), _tasks(blocks, block, threads, config)
    if format.has_tensor_scale:
        return kernel(
            quantize_by_recipe, **pointers, scale_values=_F64, format=format, recipe=RECIPES[rule]
        ).bind(**tasks, scale_values=np.array(format.scale.values))
    threshold = SCALE_RULES[rule].threshold(format.element, 52 if dtype == "float64" else 23)
    return kernel(quantize_by_rule, **pointers, format=format).bind(**tasks, threshold=threshold)


@lru_cache(maxsize=256)
def plan_dequantize(
    dtype: str, format: BlockFormat, blocks: int, block: int, threads: int, config: CodecConfig
) -> Launch:
    """The launch takes `values`, `data` and `scales`."""
    return kernel(
        dequantize_blocks,
        **_pointers(dtype, block, config),
        scale_values=_F64,
        element=format.element,
        isa=config.isa.for_access("float16"),
    ).bind(**_tasks(blocks, block, threads, config), scale_values=np.array(format.scale.values))


def _pointers(dtype: str, block: int, config: CodecConfig) -> dict[str, Access]:
    lanes = min(block, _MAX_LANES, config.isa.vector_bits // bits_of(Access(dtype).compute_dtype))
    loads = min(block, config.elements_per_step) // lanes
    values = Access(dtype, lanes, loads, short_nans=True, isa=config.isa.for_access(dtype))
    return {"values": values, "data": Access("uint8"), "scales": Access("uint8")}


def _tasks(blocks: int, block: int, threads: int, config: CodecConfig) -> dict[str, Any]:
    per_task = max(1, config.elements_per_task // block)
    return {
        "tasks": math.ceil(blocks / per_task),
        "threads": threads,
        "blocks": blocks,
        "blocks_per_task": per_task,
        "block": block,
    }
