"""What the CPU that Numba compiles for can do."""

import platform

from numba.core import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

FEATURES = frozenset(name[1:] for name in _listed.split(",") if name.startswith("+"))
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
VECTOR_BITS = 512 if "avx512bw" in FEATURES else 256 if "avx2" in FEATURES else 128
CONVERTS_F16 = IS_ARM or "f16c" in FEATURES
CACHE_LINE_BYTES = 64
