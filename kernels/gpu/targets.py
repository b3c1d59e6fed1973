"""The GPUs that kernels can be compiled for without one being present."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """An architecture, with the sizes of its best-known card: H100, B200, MI300X, MI350X."""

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
            "max_threads_per_sm": 2048,
            "multiprocessor_count": self.multiprocessors,
            "warpSize": self.warp_size,
        }


TARGETS = {
    target.name: target
    for target in (
        Target("sm_90", "cuda", 90, 32, 227 * 1024, 132),
        Target("sm_100", "cuda", 100, 32, 227 * 1024, 148),
        Target("gfx942", "hip", "gfx942", 64, 64 * 1024, 304),
        Target("gfx950", "hip", "gfx950", 64, 160 * 1024, 256),
    )
}
