"""The kernels, compiled for a CPU that has no extensions at all."""

from pathlib import Path

import pytest

from tests.processes import python


@pytest.mark.slowest
def test_kernel_tests_on_a_generic_cpu_with_one_thread():
    folders = [Path(__file__).parent / name for name in ("softmax", "codec", "gemm_mxfp4")]
    wanted = "not slow and not other_configs and not torchao"
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", wanted]
    assert " passed" in python(
        "-m", "pytest", *options, *folders, NUMBA_CPU_NAME="generic", OMP_NUM_THREADS="1"
    )
