"""The GPUs that kernels can be compiled for without one being present."""

from dataclasses import dataclass


class CompileError(Exception):
    """A Triton kernel does not compile for the target."""


@dataclass(frozen=True)
class Target:
    """An architecture, with the sizes of one well-known card of it."""

    name: str
    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int
    multiprocessors: int

    max_threads = 1024

    @property
    def properties(self) -> dict[str, int]:
        """What Triton's driver would say of the device."""
        return {
            "max_shared_mem": self.shared_bytes,
            "max_num_regs": 65536 if self.backend == "cuda" else 131072,
            "multiprocessor_count": self.multiprocessors,
            "warpSize": self.warp_size,
        }


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "cuda", 80, 32, 163 * 1024, 108),  # A100
        Target("sm_86", "cuda", 86, 32, 99 * 1024, 72),  # A10
        Target("sm_89", "cuda", 89, 32, 99 * 1024, 58),  # L4
        Target("sm_90", "cuda", 90, 32, 227 * 1024, 132),  # H100
        Target("sm_100", "cuda", 100, 32, 227 * 1024, 148),  # B200
        Target("sm_120", "cuda", 120, 32, 99 * 1024, 170),  # RTX 5090
        Target("gfx90a", "hip", "gfx90a", 64, 64 * 1024, 104),  # MI210
        Target("gfx942", "hip", "gfx942", 64, 64 * 1024, 304),  # MI300X
        Target("gfx950", "hip", "gfx950", 64, 160 * 1024, 256),  # MI350X
    )
}

FP4_TARGETS = ("sm_100", "gfx950")
"""Those on which `tl.dot_scaled` is known to become native FP4 instructions."""
