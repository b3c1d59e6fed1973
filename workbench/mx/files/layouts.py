"""How each writer names the parts of a packed tensor, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from workbench.formats.blocks import MICROSCALED
from workbench.mx.files.containers import Container

FLOATS = ("F64", "F32", "F16", "BF16")
FP8 = ("F8_E4M3", "F8_E5M2")
GGUF_TYPES = ("MXFP4", "NVFP4")


class Convention(Enum):
    """What a stored tensor scale means."""

    MULTIPLIES = auto()
    DIVIDES = auto()
    AMAX = auto()
    """The tensor's largest magnitude, which has the largest scale and the largest code."""


_TENSOR_SCALES = {"_scale_2": Convention.MULTIPLIES, "_global_scale": Convention.DIVIDES}
_WEIGHTS_TENSOR_SCALES = {f".weight{end}": each for end, each in _TENSOR_SCALES.items()}


@dataclass(frozen=True)
class Layout:
    """The parts' names share a stem, and differ in these suffixes."""

    name: str
    data: str
    scales: str
    dtypes: tuple[str, ...]
    """Of the elements, as the file names them."""
    formats: tuple[str, ...] = tuple(MICROSCALED)
    tensor_scales: Mapping[str, Convention] = field(default_factory=_TENSOR_SCALES.copy)
    needs_tensor_scale: bool = True
    """Whether the writer gives every NVFP4 tensor one, so that a missing one has been lost."""
    packs_fp6: bool = False
    """Whether four FP6 codes may be a little-endian word of three bytes."""

    def stem(self, data: str) -> str:
        return data.removesuffix(self.data)


_SCALE_SUFFIXES = ("_scale", "_scales", ".scale", ".scales")
_MLX_TENSOR_SCALES = _WEIGHTS_TENSOR_SCALES | {".global_scale": Convention.AMAX}
_TORCHAO_TENSOR_SCALES = {"_per_tensor_scale": Convention.MULTIPLIES}
_MLX_FORMATS = ("mxfp4", "nvfp4", "mxfp8_e4m3")

QUARK = Layout("quark", "", "_scale", ("U8", *FP8), packs_fp6=True)
TORCHAO = Layout(
    "torchao",
    "_qdata",
    "_scale",
    ("U8", "F4", *FP8),
    tuple(MICROSCALED),
    _TORCHAO_TENSOR_SCALES,
    False,
)
MLX = Layout("mlx", ".weight", ".scales", ("U32",), _MLX_FORMATS, _MLX_TENSOR_SCALES, False)
MODELOPT_EXPERTS = Layout(
    "modelopt",
    "",
    "_weight_scale",
    ("U8", *FP8),
    tensor_scales={"_weight_scale_2": Convention.MULTIPLIES},
)
GGUF = Layout(
    "gguf", ".weight", "", GGUF_TYPES, ("mxfp4", "nvfp4"), {".scale": Convention.MULTIPLIES}, False
)

# The first that fits counts. A scale named after the whole name is that tensor's, whatever suffix
# the name ends in, so those layouts lead.
_LAYOUTS = (
    QUARK,
    Layout("torch", "", "_scale", ("F4",)),
    Layout("gpt-oss", "_blocks", "_scales", ("U8", "F4"), ("mxfp4",)),
    Layout("gpt-oss", ".blocks", ".scales", ("U8", "F4"), ("mxfp4",)),
    Layout("compressed-tensors", "_packed", "_scale", ("U8", "F4"), packs_fp6=True),
    TORCHAO,
    MLX,
    MODELOPT_EXPERTS,
    Layout("deepseek", ".weight", ".scale", ("I8", *FP8)),
    Layout("deepseek", "", "_scale_inv", ("I8", "U8", "F4", *FP8)),
    *(
        Layout("torch", data, scales, ("U8", "F4", *FP8))
        for data in ("", ".weight", "_packed", "_data", ".data")
        for scales in _SCALE_SUFFIXES
    ),
)
_DATA_SUFFIXES = ("_blocks", ".blocks", "_packed")
_COMPANION_SUFFIXES = tuple(
    dict.fromkeys(end for each in _LAYOUTS for end in (each.scales, *each.tensor_scales))
)


def layouts_of(container: Container, data: str) -> list[Layout]:
    """Those whose names fit, whatever the dtypes."""
    return [
        each
        for each in _LAYOUTS
        if data.endswith(each.data) and each.stem(data) + each.scales in container
    ]


def expected_scales(data: str, dtype: str) -> str | None:
    """The likeliest name of its scales, if any layout has elements of this dtype."""
    fitting = [each for each in _LAYOUTS if data.endswith(each.data) and dtype in each.dtypes]
    by_suffix = [each for each in fitting if each.data not in ("", ".weight")]
    return next((each.stem(data) + each.scales for each in by_suffix + fitting), None)


def looks_packed(container: Container, name: str) -> bool:
    dtype = container[name].dtype
    if dtype in (*FLOATS, "F4", *GGUF_TYPES):
        return dtype not in FLOATS
    is_named_so = is_weight(name) or name.endswith((*_DATA_SUFFIXES, TORCHAO.data))
    return is_named_so or bool(layouts_of(container, name))


def holds_real_numbers(container: Container, name: str) -> bool:
    """A float dtype is not enough: scales have one, and bitsandbytes may pack its codes in one."""
    has_scales = f"{name}.absmax" in container or layouts_of(container, name)
    return container[name].dtype in FLOATS and not is_companion(name) and not has_scales


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def is_companion(name: str) -> bool:
    return name.endswith(_COMPANION_SUFFIXES)


def logical_name(data: str) -> str:
    """The name that the tensor had before it was packed."""
    module, dot, last = data.rpartition(".")
    if last.startswith("_") and last.endswith(TORCHAO.data):
        return module + dot + TORCHAO.stem(last[1:])
    return next((data.removesuffix(end) for end in _DATA_SUFFIXES if data.endswith(end)), data)


def stored_names(name: str) -> list[str]:
    """All that a user may mean by `name`: a module, a logical name, or any part's."""
    stems = [name, *(name.removesuffix(end) for end in _COMPANION_SUFFIXES)]
    suffixes = ["", *_DATA_SUFFIXES, ".weight", ".weight_packed", "_data", ".data"]
    suffixes += [TORCHAO.data, f"._weight{TORCHAO.data}"]
    module, dot, last = name.rpartition(".")
    names = [stem + end for stem in stems for end in suffixes]
    return list(dict.fromkeys([*names, f"{module}{dot}_{last}{TORCHAO.data}"]))
