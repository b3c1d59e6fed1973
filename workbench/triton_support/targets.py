"""The GPUs that kernels can be compiled for, and emulated on, without one being present."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from workbench.arguments import require_choice


class CompileError(Exception):
    """A Triton kernel does not compile for the target."""


@dataclass(frozen=True)
class Target:
    """An architecture, with the sizes of one well-known card of it."""

    name: str
    arch: int | str
    card: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_kib: int
    """The most that one program can have."""
    l2_mib: int
    memory_gib: int
    programs_per_multiprocessor: int
    gb_per_s: float
    tflops: Mapping[str, float] = field(hash=False)
    """The vendor's dense peaks by unit. "f16" and narrower, and "tf32", are the matrix units'."""

    max_threads = 1024

    @property
    def backend(self) -> str:
        return "cuda" if isinstance(self.arch, int) else "hip"

    @property
    def warp_size(self) -> int:
        return 32 if self.backend == "cuda" else 64

    @property
    def shared_bytes(self) -> int:
        return self.shared_kib << 10

    @property
    def registers_per_multiprocessor(self) -> int:
        return 65536 if self.backend == "cuda" else 131072


def _peaks(*tflops: float) -> dict[str, float]:
    units = ("f64", "f32", "tf32", "f16", "int8", "fp8", "fp4")
    return {unit: peak for unit, peak in zip(units, tflops, strict=False) if peak}


# fmt: off
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 80, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163, 40, 80, 32,
               2039, _peaks(19.5, 19.5, 156, 312, 624)),
        Target("sm_86", 86, "NVIDIA A10", (8, 6), 72, 1536, 99, 6, 24, 16,
               600, _peaks(1, 31.2, 62.5, 125, 250)),
        Target("sm_89", 89, "NVIDIA L4", (8, 9), 58, 1536, 99, 48, 24, 24,
               300, _peaks(0.5, 30.3, 60, 121, 242, 242)),
        Target("sm_90", 90, "NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227, 50, 80, 32,
               3350, _peaks(67, 67, 495, 989, 1979, 1979)),
        Target("sm_100", 100, "NVIDIA B200", (10, 0), 148, 2048, 227, 126, 180, 32,
               8000, _peaks(40, 80, 1125, 2250, 4500, 4500, 9000)),
        Target("sm_120", 120, "NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 99, 96, 32, 24,
               1792, _peaks(1.6, 104.8, 104.8, 209.5, 838, 419, 1676)),
        Target("gfx90a", "gfx90a", "AMD Instinct MI210", (9, 0), 104, 2048, 64, 8, 64, 32,
               1638, _peaks(45.3, 45.3, 0, 181, 181)),
        Target("gfx942", "gfx942", "AMD Instinct MI300X", (9, 4), 304, 2048, 64, 4, 192, 32,
               5300, _peaks(163.4, 163.4, 653.7, 1307, 2615, 2615)),
        Target("gfx950", "gfx950", "AMD Instinct MI350X", (9, 5), 256, 2048, 160, 4, 288, 32,
               8000, _peaks(72.1, 144.2, 0, 2310, 4614, 4614, 9228)),
    )
}
# fmt: on

DEFAULT_TARGET = TARGETS["sm_90"]

FP4_TARGETS = ("sm_100", "gfx950")
"""Those on which `tl.dot_scaled` is known to become native FP4 instructions."""


def find_target(name: str) -> Target:
    require_choice("target", name, TARGETS)
    return TARGETS[name]
