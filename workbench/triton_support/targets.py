"""The GPUs that kernels can be compiled for, and emulated on, without one being present."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from workbench.arguments import require_choice
from workbench.formats.tensor_cores import AMPERE, BLACKWELL, HOPPER, LOVELACE, Adder

UNITS = ("f64", "f32", "tf32", "f16", "int8", "fp8", "fp4")
"""The arithmetic units. "tf32", and "f16" and narrower, are the matrix units."""


class CompileError(Exception):
    """A Triton kernel does not compile for the target."""


@dataclass(frozen=True, eq=False)
class Target:
    """An architecture's facts, with the sizes of one well-known card of it."""

    name: str
    card: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    programs_per_multiprocessor: int
    shared_kib: int
    """The most shared memory that one program can have."""
    l2_mib: int
    memory_gib: int
    gb_per_s: float
    tflops: Mapping[str, float]
    """The vendor's dense peak for each unit that it has."""
    adders: Mapping[str, Adder] = field(default_factory=dict)
    """How each matrix unit adds. A unit without a model adds as IEEE says."""
    has_tma: bool = False
    """Whether the Tensor Memory Accelerator moves the tiles of tensor descriptors."""
    tensor_memory_columns: int = 0
    flushes_in_matrix_units: bool = False
    """Whether its f16 and bf16 matrix instructions take subnormals as zero."""
    has_scaled_casts: bool = False
    """Whether one instruction widens an FP4 or fp8 element and applies its E8M0 scale."""

    max_threads = 1024
    memory_bus_bits = 5120
    """This is an H100's. Only its product with the memory's clock is right for every target."""

    @property
    def clock_mhz(self) -> int:
        return _BOOST_MHZ[self.name]

    @property
    def memory_clock_khz(self) -> int:
        """Libraries take the bandwidth from this and the bus, with two transfers a cycle."""
        return round(self.gb_per_s * 1e6 * 8 / self.memory_bus_bits / 2)

    @property
    def is_nvidia(self) -> bool:
        return self.name.startswith("sm_")

    @property
    def backend(self) -> str:
        return "cuda" if self.is_nvidia else "hip"

    @property
    def arch(self) -> int | str:
        """The architecture as Triton names it."""
        return int(self.name.removeprefix("sm_")) if self.is_nvidia else self.name

    @property
    def warp_size(self) -> int:
        return 32 if self.is_nvidia else 64

    @property
    def shared_bytes(self) -> int:
        return self.shared_kib << 10

    @property
    def reserved_shared_bytes(self) -> int:
        """The shared memory that the driver takes for each program."""
        return 1024 if self.is_nvidia else 0

    @property
    def shared_banks(self) -> int:
        return 64 if self.name == "gfx950" else 32

    @property
    def lanes_of_wide_reads(self) -> list[int]:
        """The lanes in the order in which shared memory serves their 128-bit reads.

        AMD's take lanes 0 to 3 with 20 to 23, and with 64 banks also 12 to 15 and 24 to 27.
        """
        steps = {"gfx942": (1, 2, 20, 4, 8, 32), "gfx950": (1, 2, 12, 20, 4, 32)}
        order = [0]
        for step in steps.get(self.name, (1, 2, 4, 8, 16, 32)):
            order += [lane ^ step for lane in order]
        return order[: self.warp_size]

    @property
    def registers_per_multiprocessor(self) -> int:
        return 65536 if self.is_nvidia else 131072

    @property
    def casts_integers_to_bf16(self) -> bool:
        """Whether one instruction does so. Other targets round to f32 first."""
        return self.is_nvidia and self.capability >= (9, 0)

    @property
    def has_native_fp4(self) -> bool:
        return "fp4" in self.tflops


def _peaks(*tflops: float) -> dict[str, float]:
    return {unit: peak for unit, peak in zip(UNITS, tflops, strict=False) if peak}


# fmt: off
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 32, 163, 40, 80,
               2039, _peaks(19.5, 19.5, 156, 312, 624), AMPERE),
        Target("sm_86", "NVIDIA A10", (8, 6), 72, 1536, 16, 99, 6, 24,
               600, _peaks(1, 31.2, 62.5, 125, 250), AMPERE),
        Target("sm_89", "NVIDIA L4", (8, 9), 58, 1536, 24, 99, 48, 24,
               300, _peaks(0.5, 30.3, 60, 121, 242, 242), LOVELACE),
        Target("sm_90", "NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 32, 227, 50, 80,
               3350, _peaks(67, 67, 495, 989, 1979, 1979), HOPPER, has_tma=True),
        Target("sm_100", "NVIDIA B200", (10, 0), 148, 2048, 32, 227, 126, 180,
               8000, _peaks(40, 80, 1125, 2250, 4500, 4500, 9000), BLACKWELL,
               has_tma=True, tensor_memory_columns=512),
        Target("sm_120", "NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 24, 99, 96, 32,
               1792, _peaks(1.6, 104.8, 104.8, 209.5, 838, 419, 1676), BLACKWELL,
               has_tma=True),
        Target("gfx90a", "AMD Instinct MI210", (9, 0), 104, 2048, 32, 64, 8, 64,
               1638, _peaks(45.3, 45.3, 0, 181, 181), flushes_in_matrix_units=True),
        Target("gfx942", "AMD Instinct MI300X", (9, 4), 304, 2048, 32, 64, 4, 192,
               5300, _peaks(163.4, 163.4, 653.7, 1307, 2615, 2615)),
        Target("gfx950", "AMD Instinct MI350X", (9, 5), 256, 2048, 32, 160, 4, 288,
               8000, _peaks(72.1, 144.2, 0, 2310, 4614, 4614, 9228), has_scaled_casts=True),
    )
}
_BOOST_MHZ = {
    "sm_80": 1410, "sm_86": 1695, "sm_89": 2040, "sm_90": 1980, "sm_100": 1965, "sm_120": 2407,
    "gfx90a": 1700, "gfx942": 2100, "gfx950": 2200,
}
# fmt: on

DEFAULT_TARGET = TARGETS["sm_90"]
FP4_TARGETS = tuple(name for name, target in TARGETS.items() if target.has_native_fp4)


def find_target(name: str) -> Target:
    require_choice("target", name, TARGETS)
    return TARGETS[name]
