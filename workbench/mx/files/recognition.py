"""Tell from a checkpoint's headers what a packed tensor is, or why it cannot be told."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from workbench.formats.blocks import FORMATS, MXFP4, BlockFormat
from workbench.formats.orders import SCALE_ORDERS
from workbench.mx.files import layouts, tiled
from workbench.mx.files.containers import Container, Stored
from workbench.mx.files.declarations import Config, Declaration, UnreadableError, from_metadata
from workbench.mx.files.layouts import GGUF, MLX, QUARK, Convention, Layout
from workbench.mx.files.readings import Reading, misfit, readings_of

_SCALE_DTYPES = ("U8", "F8_E8M0", "F8_E4M3")


@dataclass(frozen=True)
class Packed:
    """A tensor of a file: the stored names of its parts, and how to read them."""

    data: str
    scales: str | None
    layout: str
    reading: Reading
    is_swizzled: bool = False
    tensor_scale: str | None = None
    convention: Convention = Convention.MULTIPLIES


def recognize(
    container: Container, config: Config, name: str, format: BlockFormat | None = None
) -> Packed:
    """`name` holds the elements. `format` chooses among readings, and overrules nothing."""
    data = container[name]
    if data.dtype in GGUF.dtypes:
        own = FORMATS[data.dtype.lower()]
        reading = _chosen(name, [Reading(own, own.block, data.shape, 4)], format)
        packed = Packed(name, None, GGUF.name, reading)
        return packed if own is MXFP4 else _with_tensor_scale(container, packed, GGUF, None)

    if found := tiled.float_layout(container, name):
        return _float_scaled(container, config, name, *found, format)

    layout = _layout(container, name)
    scales_name = layout.stem(name) + layout.scales
    scales = container[scales_name]
    if scales.dtype not in _SCALE_DTYPES:
        raise UnreadableError(
            f"{scales_name!r} is {scales.dtype}, so {name!r} is in no block format: float scales "
            "go with fp8 and int8; decode it with the library that wrote it."
        )
    declared = from_metadata(data.metadata, name) or from_metadata(scales.metadata, name)
    if declared and (foreign := set(declared.formats) - FORMATS.keys()):
        raise _contradiction(name, replace(declared, formats=tuple(foreign)))
    readings = readings_of(data, scales, layout, declared)
    if not readings:
        _refuse_comfy(container, name, None)
        raise misfit(name, data, scales_name, scales)

    needs_config = declared is None and _needs_config(layout, data, scales, readings)
    try:
        declared = declared or config.declaration(name, layout)
    except UnreadableError:
        if needs_config and not format:
            raise
    _refuse_unknown_packing(name, declared, format)
    if needs_config and declared and declared.formats:
        readings = _declared(name, readings, declared, format)
    reading = _chosen(name, readings, format)
    is_declared = bool(format or (declared and declared.formats == (reading.format.name,)))
    is_nvfp4 = reading.format.has_tensor_scale
    if is_nvfp4 and scales.dtype == "U8" and layout is not MLX and not is_declared:
        raise UnreadableError(
            f"{name!r} has a scale byte for each 16 elements, and nothing says which float that "
            'byte is; if the tensor is NVFP4, with E4M3 scales, pass format="nvfp4".'
        )
    _refuse_g_idx(container, name)
    _refuse_comfy(container, name, reading)

    writer = "modelopt" if is_nvfp4 and layout is QUARK else layout.name
    writer = declared.writer if declared and declared.writer else writer
    packed = Packed(name, scales_name, writer, reading, bool(declared and declared.is_swizzled))
    packed = _with_tensor_scale(container, packed, layout, declared)
    # Only Quark has a look-alike of MXFP4, so any other writer's config rules it out.
    is_told = format or (declared and (declared.formats or declared.writer != "quark"))
    if needs_config and reading.format is MXFP4 and not is_told and layouts.is_weight(name):
        raise UnreadableError(
            f"{name!r} fits both MXFP4 and Quark's amdfp4_g32, whose scales are E5M3; put the "
            'model\'s config.json beside it, or pass format="mxfp4" if you know that it is MXFP4.'
        )
    return packed


def _float_scaled(
    container: Container,
    config: Config,
    name: str,
    layout: Layout,
    own: BlockFormat,
    format: BlockFormat | None,
) -> Packed:
    data, scales = container[name], layout.stem(name) + layout.scales
    if f"{scales}_inv" in container:
        raise UnreadableError(
            f"{name!r} has both {scales!r} and '{scales}_inv', and the file does not say which "
            "multiplies; give the parts to wb.mx.MXTensor."
        )
    declared = from_metadata(data.metadata, name)
    if declared and declared.formats != (own.name,):
        raise _contradiction(name, declared)
    block = tiled.block_of((name, scales), container, own, declared, config, format is not None)
    reading = _chosen(name, [Reading(own, block, data.shape, 8)], format)
    with suppress(UnreadableError):  # The shapes have told all but the writer's name.
        declared = declared or config.declaration(name, layout)
    _refuse_unknown_packing(name, declared, format)
    _refuse_g_idx(container, name)
    writer = "compressed-tensors" if layout is QUARK else layout.name
    packed = Packed(
        name, scales, declared.writer if declared and declared.writer else writer, reading
    )
    return _with_tensor_scale(container, packed, layout, None)


def _refuse_unknown_packing(
    name: str, declared: Declaration | None, format: BlockFormat | None
) -> None:
    if declared and declared.unknown_packing and not format:
        raise UnreadableError(
            f"{declared.source} names the format {declared.unknown_packing}, which is none that we "
            f"know; decode {name!r} with the library that wrote it, or pass format= if it is plain."
        )


def _layout(container: Container, name: str) -> Layout:
    dtype, named = container[name].dtype, layouts.layouts_of(container, name)
    if fitting := [each for each in named if dtype in each.dtypes]:
        layout = fitting[0]
        table = container[layout.stem(name) + layout.scales].shape
        if name.endswith("blocks") and table == container[name].shape[:-1]:
            return replace(layout, name="gpt-oss", formats=("mxfp4",))  # under any scales' name
        return layout
    if named or not (expected := layouts.expected_scales(name, dtype)):
        raise UnreadableError(
            f"{name!r} is packed as {dtype}, in none of the layouts of a block format; decode it "
            "with the library that wrote it."
        )
    raise UnreadableError(
        f"the scale tensor of {name!r}, {expected!r}, is missing; if it is in another shard, pass "
        "the folder. Without one, the tensor is in no block format."
    )


def _needs_config(layout: Layout, data: Stored, scales: Stored, readings: list[Reading]) -> bool:
    if layout is MLX:  # Only its config says that there is a tensor scale.
        return readings[0].format.has_tensor_scale
    # Quark's bytes may also be FP4 with E5M3 scales, in MXFP4's very shapes.
    return len(readings) > 1 or (layout is QUARK and data.dtype == scales.dtype == "U8")


def _declared(
    name: str, readings: list[Reading], declared: Declaration, format: BlockFormat | None
) -> list[Reading]:
    kept = [each for each in readings if each.format.name in declared.formats]
    may_be_look_alike = any(each.startswith("fp4 ") for each in declared.formats)
    if not kept or (may_be_look_alike and not format):
        raise _contradiction(name, declared)
    return kept


def _chosen(name: str, readings: list[Reading], format: BlockFormat | None) -> Reading:
    names = list(dict.fromkeys(each.format.name for each in readings))
    if format and format.name not in names:
        raise UnreadableError(
            f'format = "{format}", but {name!r} is {" or ".join(names)}; '
            + ("pass one of those." if len(names) > 1 else "leave format out.")
        )
    # Without elements, every reading is as good as the first.
    if not format and len(names) > 1 and readings[0].shape[-1]:
        choices = " or ".join(f'format="{each}"' for each in names)
        raise UnreadableError(
            f"{name!r} fits several formats, and neither the file nor a config.json beside it "
            f"says which; pass {choices}."
        )
    return next(each for each in readings if not format or each.format.name == format.name)


def _with_tensor_scale(
    container: Container, packed: Packed, layout: Layout, declared: Declaration | None
) -> Packed:
    name, format, batch = packed.data, packed.reading.format, packed.reading.shape[:-2]
    places = {layout.stem(name) + end: each for end, each in layout.tensor_scales.items()}
    found = [each for each in places if each in container]
    is_declared = declared.has_tensor_scale if declared else None
    if not found:
        is_needed = layout.needs_tensor_scale if is_declared is None else is_declared
        if format.has_tensor_scale and is_needed:
            raise UnreadableError(
                f"{name!r} is NVFP4, and its tensor scale, {' or '.join(map(repr, places))}, is "
                "missing; if it is in another shard, pass the folder. If there is none, give the "
                "parts to wb.mx.MXTensor."
            )
        return packed
    scale = container[found[0]]
    if not format.has_tensor_scale:
        problem = f"has the shapes of {format}, and yet a tensor scale, {found[0]!r}"
    elif is_declared is False:
        problem = f"is said to have no tensor scale, and yet has {found[0]!r}"
    elif len(found) > 1:
        problem = f"has two tensor scales, {found[0]!r} and {found[1]!r}"
    elif scale.dtype not in layouts.FLOATS:
        problem = f"has a tensor scale, {found[0]!r}, that is {scale.dtype} and no float"
    elif math.prod(scale.shape) != 1 and scale.shape not in (batch, (*batch, 1), (*batch, 1, 1)):
        problem = (
            f"has shape {packed.reading.shape} and {found[0]!r} {scale.shape}, which is neither "
            "one number nor one for each matrix"
        )
    else:
        return replace(packed, tensor_scale=found[0], convention=places[found[0]])
    raise UnreadableError(f"{name!r} {problem}; decode it with the library that wrote it.")


def _refuse_g_idx(container: Container, name: str) -> None:
    module = name.rpartition(".")[0]
    if f"{module}.weight_g_idx" in container:
        raise UnreadableError(
            f"{name!r} has its columns assigned to blocks by '{module}.weight_g_idx'; decode it "
            "with the library that wrote it."
        )


def _refuse_comfy(container: Container, name: str, reading: Reading | None) -> None:
    """ComfyUI's files have a plain layout's names, and its shapes where no padding is needed."""
    module, metadata = name.rpartition(".")[0], container[name].metadata
    is_marked = "_quantization_metadata" in metadata or f"{module}.comfy_quant" in container
    if reading:
        # ModelOpt adds its config to the metadata only in the step that may also swizzle.
        is_modelopts = "modelopt" in metadata.get("quantization_config", "")
        is_marked |= reading.format.has_tensor_scale and is_modelopts
        table = math.prod(reading.shape[:-1]), reading.shape[-1] // reading.block
        is_marked &= SCALE_ORDERS["nvidia"].padded(*table) == table
    if is_marked:
        raise UnreadableError(
            f"{name!r} was exported for ComfyUI, and such a file does not say whether its scales "
            "are in NVIDIA's order, or which nibble of FP4 comes first; decode it with the library "
            "that wrote it."
        )


def _contradiction(name: str, declared: Declaration) -> UnreadableError:
    claim = f"{declared.source} says that {name!r} is {' or '.join(declared.formats)}"
    if FORMATS.keys() >= set(declared.formats):
        return UnreadableError(
            f"{claim}, which its shapes do not fit; if that is another model's config, move the "
            "file away from it."
        )
    if FORMATS.keys() & set(declared.formats):
        return UnreadableError(f"{claim}, by the type of its layer; pass format= if you know.")
    return UnreadableError(f"{claim}, which is no format of ours; decode it with its own library.")
