"""The instruction sets that kernels are written for, and which of them this CPU has."""

import platform
from dataclasses import dataclass, field
from typing import Literal

from numba.core import config
from numba.core.codegen import get_host_cpu_features

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class InstructionSet:
    """What a kernel asks for. LLVM still selects instructions for the CPU that it compiles on."""

    name: str
    vector_bits: int = field(repr=False)
    byte_dot: Literal["portable", "maddubs", "vnni", "sdot"] = field(repr=False)
    converts_f16: bool = field(repr=False)
    features: tuple[str, ...] = field(repr=False)
    """What the CPU must have, by LLVM's names."""

    def for_access(self, dtype: str) -> "InstructionSet":
        """The plainest set that loads and stores `dtype` as this one does: they share kernels."""

        def what_matters(isa: InstructionSet) -> tuple[int, bool]:
            bits = isa.vector_bits if dtype in ("float16", "bfloat16") else 0
            return bits, isa.converts_f16 and dtype == "float16"

        return next((isa for isa in HOST_ISAS if what_matters(isa) == what_matters(self)), self)


INSTRUCTION_SETS = {
    each.name: each
    for each in (  # from worst to best
        InstructionSet("portable", 128, "portable", False, ()),
        InstructionSet("ssse3", 128, "maddubs", False, ("ssse3",)),
        InstructionSet("f16c", 128, "maddubs", True, ("ssse3", "f16c")),
        InstructionSet("avx2", 256, "maddubs", True, ("avx2", "f16c")),
        InstructionSet("avx_vnni", 256, "vnni", True, ("avx2", "f16c", "avxvnni")),
        InstructionSet("avx512", 512, "maddubs", True, ("avx512bw",)),
        InstructionSet("avx512_vnni", 512, "vnni", True, ("avx512bw", "avx512vnni")),
        InstructionSet("neon", 128, "portable", True, ("neon",)),
        InstructionSet("neon_dot", 128, "sdot", True, ("neon", "dotprod")),
    )
}


def supported_by(features: frozenset[str]) -> tuple[InstructionSet, ...]:
    return tuple(each for each in INSTRUCTION_SETS.values() if features.issuperset(each.features))


def _host_features() -> frozenset[str]:
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    named = [name[1:] for name in listed.split(",") if name.startswith("+")]
    return frozenset([*named, "neon"] if IS_ARM else named)  # macOS lists no features


HOST_FEATURES = _host_features()
HOST_ISAS = supported_by(HOST_FEATURES)
BEST_ISA = HOST_ISAS[-1]
HAS_FMA = IS_ARM or "fma" in HOST_FEATURES
