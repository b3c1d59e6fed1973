"""Block formats: small floats along K, and a scale for each block of them."""

from dataclasses import asdict, dataclass

from workbench.arguments import as_integer, require_choice
from workbench.formats.elements import E2M1, E2M3, E3M2, E4M3, E5M2, ElementFormat
from workbench.formats.scales import E4M3_SCALE, E8M0_SCALE, ScaleFormat

MAX_BLOCK = 1 << 24


@dataclass(frozen=True)
class BlockFormat:
    name: str
    element: ElementFormat
    block: int = 32
    scale: ScaleFormat = E8M0_SCALE

    @property
    def has_tensor_scale(self) -> bool:
        """A scale with a mantissa has a short range, which one float32 for the tensor extends."""
        return self.scale.element is not None

    def __str__(self) -> str:
        return self.name


FORMATS = {
    each.name: each
    for each in (
        BlockFormat("mxfp4", E2M1),
        BlockFormat("nvfp4", E2M1, block=16, scale=E4M3_SCALE),
        BlockFormat("mxfp8_e4m3", E4M3),
        BlockFormat("mxfp8_e5m2", E5M2),
        BlockFormat("mxfp6_e2m3", E2M3),
        BlockFormat("mxfp6_e3m2", E3M2),
    )
}
MXFP4 = FORMATS["mxfp4"]


def checked_format(format: str | BlockFormat, name: str = "format") -> BlockFormat:
    if isinstance(format, BlockFormat):
        return format
    if isinstance(format, dict):  # as `dataclasses.asdict` leaves an MXTensor's
        format = next((each.name for each in FORMATS.values() if asdict(each) == format), format)
    require_choice(name, format, FORMATS)
    return FORMATS[format]


def checked_block(block: object, name: str = "block") -> int:
    size = as_integer(name, block, "use a power of two such as 32")
    if size < 0:
        raise ValueError(f"{name} = {size} is negative; use a power of two such as 32.")
    if not 2 <= size <= MAX_BLOCK or size & (size - 1):
        raise ValueError(f"{name} = {size} is not a power of two from 2 to 2^24; 32 is usual.")
    return size


def check_whole_blocks(k: int, block: int, name: str = "block") -> None:
    if 0 < k < block:
        raise ValueError(f"K = {k} is below {name} = {block}; pad the last axis to {block}.")
    if k % block:
        raise ValueError(
            f"K = {k} is not a multiple of {name} = {block}; pad the last axis to {k + -k % block}."
        )
