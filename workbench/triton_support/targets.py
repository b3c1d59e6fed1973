"""The GPUs that kernels can be compiled for, and emulated on, without one being present."""

from dataclasses import dataclass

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


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 80, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163, 40, 80),
        Target("sm_86", 86, "NVIDIA A10", (8, 6), 72, 1536, 99, 6, 24),
        Target("sm_89", 89, "NVIDIA L4", (8, 9), 58, 1536, 99, 48, 24),
        Target("sm_90", 90, "NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227, 50, 80),
        Target("sm_100", 100, "NVIDIA B200", (10, 0), 148, 2048, 227, 126, 180),
        Target("sm_120", 120, "NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 99, 96, 32),
        Target("gfx90a", "gfx90a", "AMD Instinct MI210", (9, 0), 104, 2048, 64, 8, 64),
        Target("gfx942", "gfx942", "AMD Instinct MI300X", (9, 4), 304, 2048, 64, 4, 192),
        Target("gfx950", "gfx950", "AMD Instinct MI350X", (9, 5), 256, 2048, 160, 4, 288),
    )
}

DEFAULT_TARGET = TARGETS["sm_90"]

FP4_TARGETS = ("sm_100", "gfx950")
"""Those on which `tl.dot_scaled` is known to become native FP4 instructions."""


def find_target(name: str) -> Target:
    require_choice("target", name, TARGETS)
    return TARGETS[name]
