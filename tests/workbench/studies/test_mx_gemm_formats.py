import sys

import pytest

from workbench.studies.mx_gemm_formats import working_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="The peak is read from /proc.")
def test_a_mixed_product_needs_scratch_but_no_decoded_copy():
    """A copy in float64 would be 8 bytes an element. 0 would mean that the rise is hidden."""
    assert 0.02 < working_bytes([("bfloat16", "mxfp4")], [(1024, 1024, 2048)]) < 4
