"""Decode blocks, and multiply them by their scales."""

from workbench.formats.elements import ElementFormat

from ..simd import InstructionSet, Pointer, Scalar, Vector, inline, read, stack, step_of, store
from .elements import Fields, decode, gain_of, load_codes


@inline
def _values(
    data: Pointer, index: Scalar, out: Pointer, element: ElementFormat, isa: InstructionSet
) -> Vector:
    """One step of `out`."""
    lanes = out.access.lanes
    starts = range(0, step_of(out), lanes)
    codes = stack([load_codes(data, index + at, lanes, element.per_byte) for at in starts])
    values = decode(codes, Fields.of(element), isa) * gain_of(element)
    return values.astype(out.access.compute_dtype)


def dequantize_blocks(
    task: int,
    scratch: Pointer,
    values: Pointer,
    data: Pointer,
    scales: Pointer,
    scale_values: Pointer,
    element: ElementFormat,
    isa: InstructionSet,
    blocks: int,
    blocks_per_task: int,
    block: int,
) -> None:
    for index in range(task * blocks_per_task, min((task + 1) * blocks_per_task, blocks)):
        scale = read(scale_values, read(scales, index))
        for at in range(index * block, (index + 1) * block, step_of(values)):
            store(values, at, _values(data, at, values, element, isa) * scale)
