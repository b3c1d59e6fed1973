"""Read what a checkpoint says of a tensor, in its safetensors metadata or in its config.json."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.formats.blocks import (
    FORMATS,
    MICROSCALED,
    MXFP4,
    WHOLE,
    Block,
    BlockFormat,
    block_for,
    checked_block,
)
from workbench.formats.elements import INT8
from workbench.mx.files.containers import read_json
from workbench.mx.files.layouts import MLX, QUARK, TORCHAO, Layout, logical_name
from workbench.mx.tensor import MXTensor

_OWN_KEY = "{}:block_format"
# torchao names an element by torch's dtype for it, where there is one.
_TORCHAO_FORMATS = {
    each.name.removeprefix("mx") if each.element.bits == 6 else each.element.dtype_name: each.name
    for each in MICROSCALED.values()
    if not each.has_tensor_scale
}
# Quark's names for an element are fp4, fp6_e2m3 and so on.
_QUARK_FORMATS = {(name[2:], each.scale.name): name for name, each in MICROSCALED.items()}
# The `format` names of compressed-tensors that store a block format plainly, or none at all.
_COMPRESSED_TENSORS_FORMATS = (
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp6-pack-quantized", "mxfp8-quantized"),
    *("float-quantized", "naive-quantized", "int-quantized", "pack-quantized"),
    *("dense", "mixed-precision", None),
)
# The block of each of its strategies.
_STRATEGIES: dict[str, Callable[[Any], Block]] = {
    "tensor": lambda _: (WHOLE, WHOLE),
    "channel": lambda _: (1, WHOLE),
    "group": lambda weights: (1, weights["group_size"]),
    "block": lambda weights: weights["block_structure"],
}


class UnreadableError(ValueError):
    """Why one tensor cannot be loaded. The rest of its checkpoint may be fine."""


@dataclass(frozen=True)
class Declaration:
    source: str
    formats: tuple[str, ...] = ()
    """The tensor is one of these. A format that is not ours is described in words."""
    block: Block | None = None
    is_swizzled: bool = False
    has_tensor_scale: bool | None = None
    writer: str | None = None
    unknown_packing: str | None = None
    """The name of a way to pack tensors that we do not know, and which this one may be in."""


def own_metadata(data: str, tensor: MXTensor, layout: str) -> dict[str, str]:
    """What `save` records of the tensor whose elements it stores as `data`."""
    facts = {"format": tensor.format.name, "block": tensor.block, "layout": layout}
    facts["has_tensor_scale"] = tensor.tensor_scale is not None
    return {_OWN_KEY.format(data): json.dumps(facts)}


def from_metadata(metadata: Mapping[str, str], data: str) -> Declaration | None:
    """Read the metadata that `save` or torchao wrote."""
    source = "the file's metadata"
    with _understood(f"{source} for {data!r}", "write the file again"):
        if text := metadata.get(_OWN_KEY.format(data)):
            facts = json.loads(text)
            formats = (str(facts["format"]),)
            block = (
                block_for(FORMATS[formats[0]], facts["block"]) if formats[0] in FORMATS else None
            )
            has_scale, writer = bool(facts["has_tensor_scale"]), str(facts["layout"])
            return Declaration(source, formats, block, has_tensor_scale=has_scale, writer=writer)
        if not data.endswith(TORCHAO.data) or not (text := metadata.get(logical_name(data))):
            return None
        entry = json.loads(text)
        kind, facts = entry["_type"], entry["_data"]
        if kind not in ("MXTensor", "NVFP4Tensor"):
            return Declaration(source, (f"torchao's {kind}",))
        name = "nvfp4"
        if kind == "MXTensor":
            element = facts["elem_dtype"]
            element = element if isinstance(element, str) else element["_data"]
            name = _TORCHAO_FORMATS.get(element, f"{element} in blocks")
        return Declaration(
            source,
            (name,),
            checked_block(facts["block_size"]),
            bool(facts.get("is_swizzled_scales")),
            "per_tensor_scale" in entry["_tensor_data_names"],
        )


class Config:
    """A folder's config.json, which is read only when a tensor needs it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "config.json"

    def declaration(self, data: str, layout: Layout) -> Declaration | None:
        if not self._path.is_file():
            return None
        source, layer = str(self._path), logical_name(data).removesuffix(".weight")
        if isinstance(self._content, ValueError):
            raise UnreadableError(f"{self._content} Or say what {data!r} is, with format=.")
        with _understood(source, "fix it, or pass format="):
            if layout is MLX:
                entry = (self._content.get("quantization") or {}).get(layer) or {}
                has_scale = isinstance(entry, dict) and bool(entry.get("global_scale"))
                return Declaration(source, has_tensor_scale=has_scale or None)
            config = self._quantization
            method = config.get("quant_method")
            if layout is QUARK and (method == "quark" or "global_quant_config" in config):
                return self._quark(config, layer)
            if method == "compressed-tensors":
                groups = (config, *(config.get("config_groups") or {}).values())
                names = [each.get("format") for each in groups if isinstance(each, dict)]
                unknown = [repr(name) for name in names if name not in _COMPRESSED_TENSORS_FORMATS]
                # Its only FP6 is E2M3. Shapes tell which of its groups a tensor is in.
                has_fp6 = "mxfp6-pack-quantized" in names
                formats = tuple(each for each in MICROSCALED if has_fp6 and each != "mxfp6_e3m2")
                packing = unknown[0] if unknown else None
                return Declaration(source, formats, writer=method, unknown_packing=packing)
            writer = method if method == "modelopt" else None
            return Declaration(source, writer=writer) if config else None

    def float_blocks(self, format: BlockFormat) -> list[Block]:
        """The blocks that it gives to any weights in this format, which has float scales."""
        if not self._path.is_file() or isinstance(self._content, ValueError):
            return []
        with _understood(str(self._path), "fix it, or move the file away from it"):
            config, is_integer = self._quantization, format.element == INT8
            if tile := config.get("weight_block_size"):
                is_meant = ("int8" in str(config.get("quant_method"))) == is_integer
                return [block_for(format, tile)] if is_meant else []
            groups = (config.get("config_groups") or {}).values()
            weights = [each.get("weights") or {} for each in groups if isinstance(each, dict)]
            return [
                block_for(format, _STRATEGIES[each["strategy"]](each))
                for each in weights
                if (each.get("num_bits"), each.get("type")) == (8, "int" if is_integer else "float")
                and each.get("strategy") in _STRATEGIES
                and each.get("symmetric", True)
            ]

    @cached_property
    def _content(self) -> Any:
        try:
            return read_json(self._path)
        except ValueError as error:
            return error  # Kept, so that a listing does not parse it once for each tensor.

    @cached_property
    def _quantization(self) -> Any:
        holders = self._content, self._content.get("text_config") or {}
        keys = "quantization_config", "compression_config"
        return next((each[key] for each in holders for key in keys if each.get(key)), {})

    @cached_property
    def _patterns(self) -> list[str]:
        names = self._quantization.get("layer_quant_config") or {}
        return [each for each in names if re.search(r"[*?[]", each)]

    def _quark(self, config: Any, layer: str) -> Declaration:
        """A layer's own entry counts, then the first pattern, then its type's, then the global
        one. A file does not give a layer's type, so any type's entry may be the one."""
        by_name = config.get("layer_quant_config") or {}
        fitting = (each for each in self._patterns if fnmatchcase(layer, each))
        if own := by_name.get(layer) or by_name.get(next(fitting, None)):
            entries = [own]
        else:
            by_type = config.get("layer_type_quant_config") or {}
            entries = [*by_type.values(), config["global_quant_config"]]
        weights = [each["weight"] for each in entries if each.get("weight")]
        # A list has stages: the elements, and then the quantization of their scales.
        stages = [each if isinstance(each, list) else [each] for each in weights]
        formats = tuple(dict.fromkeys(map(_quark_format, stages)))
        is_flat = formats == ("nvfp4",) and all(len(each) == 1 for each in stages)
        has_scale = False if is_flat else None
        return Declaration(str(self._path), formats, has_tensor_scale=has_scale, writer="quark")


def _quark_format(stages: list[Any]) -> str:
    first, last = stages[0], stages[-1]
    words = f"{first.get('scale_format')} {first.get('scale_type')}"
    named = re.search(r"e\dm\d", last["dtype"] if last.get("is_scale_quant") else words)
    element, scale = first["dtype"], named[0].upper() if named else "E8M0"
    if scale == "E8M0" and element.startswith(("fp4", "fp6")):
        block = int(first.get("group_size") or MXFP4.block)
        if block != MXFP4.block:
            return f"{element} in blocks of {block}"
    return _QUARK_FORMATS.get((element, scale), f"{element} with {scale} scales")


@contextmanager
def _understood(source: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UnreadableError(
            f"{source} is not as its writer leaves it ({type(error).__name__}: {error}); {way_out}."
        ) from None
