"""Which instruction sets a CPU's features allow."""

import pytest

from workbench.kernels.cpu.simd.isa import supported_by

HASWELL = "ssse3 f16c avx2"


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("", "portable"),
        (HASWELL, "portable ssse3 f16c avx2"),
        (f"{HASWELL} avxvnni", "portable ssse3 f16c avx2 avx_vnni"),
        (f"{HASWELL} avx512bw avx512vnni", "portable ssse3 f16c avx2 avx512 avx512_vnni"),
        ("neon dotprod", "portable neon neon_dot"),
    ],
)
def test_all_that_a_cpu_has_are_listed_with_the_best_last(features, expected):
    assert [isa.name for isa in supported_by(frozenset(features.split()))] == expected.split()
