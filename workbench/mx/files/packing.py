"""Turn the stored parts of a tensor into an `MXTensor`, and back."""

import math

import torch

from workbench.formats.blocks import FORMATS, MXFP4, WHOLE, BlockFormat, table_shape
from workbench.formats.orders import SCALE_ORDERS
from workbench.mx.files.containers import Container
from workbench.mx.files.declarations import UnreadableError
from workbench.mx.files.layouts import Convention, is_weight, logical_name
from workbench.mx.files.recognition import Packed
from workbench.mx.parts import pack_nibbles
from workbench.mx.scale_orders import unswizzle_scales
from workbench.mx.tensor import MXTensor

_GGUF_BLOCKS_TOGETHER = {"mxfp4": 1, "nvfp4": 4}
_FP6_CODES = 64
_DEEPSEEK_TILE = (128, 128)


def read(container: Container, packed: Packed, expert: int | None) -> MXTensor:
    format, block, shape, bits, is_transposed = packed.reading
    shape = shape if expert is None else shape[1:]
    data = container[packed.data].read(expert)
    if packed.scales is None:
        data, scales = _from_gguf(packed, data)
    else:
        scales = _scales(container, packed, packed.scales, expert)
        if is_transposed:
            data, scales = data.mT.contiguous(), scales.mT.contiguous()
        # MLX's words are little-endian, so their bytes are in our order.
        data = data.flatten().view(torch.uint8).reshape(*shape[:-1], shape[-1] * bits // 8)
    if bits == 6:
        data = _unpack_fp6(data)
    elif format.element.bits == 6 and data.numel() and data.max() >= _FP6_CODES:
        raise UnreadableError(
            f"{packed.data!r} has bytes above 63, so it is not {format}; check format."
        )
    ends = ("_zero_point", "_offset") if format.name == "int8" else ("_zero_point",)
    for shift in (logical_name(packed.data) + end for end in ends):
        if shift in container and container[shift].read(None).float().any():
            raise UnreadableError(
                f"{packed.data!r} is shifted by {shift!r}, which no block format is; decode it "
                "with the library that wrote it."
            )
    tensor_scale = _tensor_scale(container, packed, expert)
    return MXTensor(data, scales, block, format=format, tensor_scale=tensor_scale)


def stored_parts(name: str, tensor: MXTensor, layout: str) -> dict[str, torch.Tensor | None]:
    """By stored name, the elements first. A name with None must stay free."""
    data, scales, format = tensor.data.contiguous(), tensor.scales, tensor.format
    if scales is None:
        ones = "scales of 1.0" if format.has_float_scales else f"bytes of {format.scale.one}"
        raise ValueError(f"{name!r} has no scales, which files need; give it {ones}.")
    _require_room(name, tensor, layout)
    if layout == "gpt-oss":
        blocks = data.reshape(*scales.shape, tensor.block // 2)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}
    if format.element.bits == 6:
        data = data & _FP6_CODES - 1
    # The other writers store E8M0 and FP4 as plain bytes, and FP8 under its own dtype.
    if layout == "torch" or format.element.bits == 8:
        data = data.view(getattr(torch, format.element.dtype_name))
    elif format.element.bits == 6:
        data = _pack_fp6(data)
    if layout == "torch" or format.scale.element:
        scales = scales.contiguous().view(getattr(torch, format.scale.dtype_name))
    stem = name if layout == "torch" or is_weight(name) else f"{name}.weight"
    is_suffixed = layout == "compressed-tensors" and format.element.bits < 8
    parts: dict[str, torch.Tensor | None] = {stem + "_packed" * is_suffixed: data}
    if layout == "compressed-tensors" and tensor.block == (WHOLE, WHOLE) and scales.shape == (1, 1):
        scales = scales[0]
    parts[f"{stem}_scale" + "_inv" * (layout == "deepseek")] = scales
    if layout == "deepseek" or format.has_float_scales:  # `load` could not tell the two apart.
        parts[f"{stem}_scale" + "_inv" * (layout != "deepseek")] = None
    if format.has_tensor_scale:
        gain = tensor.tensor_scale
        parts[f"{stem}_scale_2"] = gain[..., 0, 0] if gain is not None and gain.ndim else gain
        parts[f"{stem}_global_scale"] = None
    return parts


def default_layout(tensor: MXTensor) -> str:
    if tensor.format == MXFP4:
        return "gpt-oss"
    if tensor.format.has_float_scales:
        return "deepseek" if tensor.block == _DEEPSEEK_TILE else "compressed-tensors"
    return "quark" if tensor.block == tensor.format.block else "torch"


def _require_room(name: str, tensor: MXTensor, layout: str) -> None:
    format = tensor.format
    if FORMATS.get(format.name) != format:
        problem = "is in a format of your own, which no file names; save its data and scales"
    elif layout == "gpt-oss" and format != MXFP4:
        problem = f"is {format}, and the gpt-oss layout holds only mxfp4; leave layout out"
    elif format.has_float_scales:
        return
    elif layout == "deepseek":
        problem = f"is {format}, and the deepseek layout is for float scales; leave layout out"
    elif layout == "compressed-tensors" and format.has_tensor_scale:
        problem = (
            f"is {format}, and compressed-tensors stores the reciprocal of its tensor scale, "
            "which would not come back bit for bit; leave layout out"
        )
    elif layout == "compressed-tensors" and format.name in ("mxfp6_e3m2", "mxfp8_e5m2"):
        problem = f"is {format}, which compressed-tensors does not have; leave layout out"
    elif layout not in ("gpt-oss", "torch") and tensor.block != format.block:
        problem = (
            f"has block = {tensor.block}, and the {layout} layout holds only {format.block}; "
            f"use {'gpt-oss or ' * (format == MXFP4)}torch"
        )
    else:
        return
    raise ValueError(f"{name!r} {problem}.")


def _scales(container: Container, packed: Packed, name: str, expert: int | None) -> torch.Tensor:
    if packed.reading.format.has_float_scales:
        table, shape = container[name].read(None), table_shape(*packed.reading[1:3])
        table = (table.view(torch.float8_e8m0fnu) if table.dtype == torch.uint8 else table).float()
        table = table.reshape(()).expand(shape) if table.numel() == 1 else table.reshape(shape)
        return (table if expert is None else table[expert]).contiguous()
    if not packed.is_swizzled:
        return container[name].read(expert)
    # torchao tiles the rows of all matrices as one table, so experts may share a tile.
    *leading, k = packed.reading.shape
    cols = k // packed.reading.block
    if expert is not None and SCALE_ORDERS["nvidia"].padded(leading[-1], cols)[0] == leading[-1]:
        return _unswizzled(container[name].read(expert), leading[1:], cols)
    table = _unswizzled(container[name].read(None), leading, cols)
    return table if expert is None else table[expert].clone()


def _unswizzled(stored: torch.Tensor, leading: list[int], cols: int) -> torch.Tensor:
    return unswizzle_scales(stored, "nvidia", (math.prod(leading), cols)).reshape(*leading, cols)


def _tensor_scale(container: Container, packed: Packed, expert: int | None) -> torch.Tensor | None:
    if packed.tensor_scale is None:
        return None
    scale = stored = container[packed.tensor_scale].read(None).float()
    if scale.numel() != 1:
        scale = stored.reshape(packed.reading.shape[:-2])
        scale = scale if expert is None else scale[expert]
    if packed.convention is Convention.AMAX:
        return scale / _largest(packed.reading.format)
    if packed.convention is Convention.MULTIPLIES:
        return scale
    if not scale.reciprocal().isfinite().all():
        raise UnreadableError(
            f"{packed.tensor_scale!r} divides the tensor, and holds 0 or NaN; export it again."
        )
    return scale.reciprocal()


def _largest(format: BlockFormat) -> float:
    assert format.scale.element is not None
    return format.element.largest * format.scale.element.largest


def _from_gguf(packed: Packed, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One block, or NVFP4's four, are stored as their scales and then their elements:

        s0 s1 s2 s3 | block 0 | block 1 | block 2 | block 3

    In a block of n, byte j holds element j in its low nibble, and j + n/2 in its high one.
    """
    format, block, shape = packed.reading[:3]
    count = _GGUF_BLOCKS_TOGETHER[format.name]
    groups = stored.unflatten(-1, (shape[-1] // (count * block), count * (1 + block // 2)))
    scales = groups[..., :count].flatten(-2).contiguous()
    blocks = groups[..., count:].unflatten(-1, (count, block // 2))
    data = pack_nibbles(torch.cat((blocks & 15, blocks >> 4), dim=-1).flatten(-3))
    if format == MXFP4:
        return data, scales
    # ggml's E4M3 has no sign and no NaN: it ignores bit 7, and reads 0x7F as 0 and 0xFF as 480.
    if (scales == 0xFF).any():
        raise UnreadableError(
            f"{packed.data!r} has a scale byte 0xFF, which is no E4M3 number; convert it again."
        )
    return data, (scales & 0x7F).masked_fill(scales == 0x7F, 0)


def _unpack_fp6(data: torch.Tensor) -> torch.Tensor:
    """Four codes are a little-endian word of three bytes, the first code lowest."""
    low, middle, high = data.unflatten(-1, (data.shape[-1] // 3, 3)).unbind(-1)
    codes = low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2
    return torch.stack(codes, dim=-1).flatten(-2) & _FP6_CODES - 1


def _pack_fp6(codes: torch.Tensor) -> torch.Tensor:
    a, b, c, d = codes.unflatten(-1, (codes.shape[-1] // 4, 4)).unbind(-1)
    return torch.stack((a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2), dim=-1).flatten(-2)
