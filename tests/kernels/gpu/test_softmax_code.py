"""What the Triton softmax compiles to. None of this needs a GPU."""

import os

import pytest
import torch

import workbench as wb

pytest.importorskip("triton")

TARGETS = ["sm_90", "sm_100", "gfx942", "gfx950"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WIDTHS = [(d, bits) for d in DTYPES for bits in (16, 32, 64, 128) if bits >= 8 * d.itemsize]


def compiled(target, dtype, cols, skip=0, **options):
    x = torch.empty(64 * cols + skip, dtype=dtype, device="meta")[skip:].view(64, cols)
    (code,) = wb.inspect(wb.softmax, x, target=target, **options)
    return code


def processor_seconds():
    """Of this process and of ptxas. Unlike the wall clock, a busy machine does not add to it."""
    return sum(os.times()[:4])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "bits"), WIDTHS)
def test_each_width_gives_loads_of_just_that_width(dtype, bits, target):
    code = compiled(target, dtype, 1024, vector_bits=bits)
    assert set(code.loads) == set(code.stores) == {bits}
    nvidia = target.startswith("sm")
    assert ("shfl.sync.bfly" if nvidia else "dpp") in code.cross_lane_ops
    if bits == 128:
        assert ("ld.global.v4" if nvidia else "buffer_load_dwordx4") in code.assembly


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
@pytest.mark.parametrize("cols", [8, 65536])
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_widths_hold_when_streaming_for_tiny_rows_and_at_their_least_alignment(bits, cols, target):
    code = compiled(target, torch.bfloat16, cols, skip=bits // 16, vector_bits=bits)
    assert set(code.loads) == set(code.stores) == {bits}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cols", [1000, 2000])
def test_the_default_reaches_128_bits_where_triton_alone_would_not(cols, dtype, target):
    code = compiled(target, dtype, cols)
    assert set(code.loads) == {128}
    assert not code.warnings


# Each kernel at its most registers a thread, for every width of load.
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cols", [64, 16383, 32766, 32768, 65538, 1048576, 1048577])
def test_no_default_spills_or_is_slow_to_compile(cols, dtype, target):
    began = processor_seconds()
    code = compiled(target, dtype, cols)
    assert processor_seconds() - began < 5
    assert code.spill_bytes == 0


def test_threads_of_a_warp_load_neighbouring_vectors():
    layout = compiled("sm_90", torch.bfloat16, 1024).layouts[0]
    assert layout.elements()[:32, :8].ravel().tolist() == list(range(256))


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_120", "gfx90a"])
def test_other_cards(target):
    assert compiled(target, torch.bfloat16, 1000).load_bits == 128


def test_inspecting_leaves_the_output_alone():
    x = torch.ones(8, 8).T
    wb.inspect(wb.softmax, x, out=x)
    assert (x == 1).all()


def test_narrow_rows_far_apart_keep_their_width():
    x = torch.empty_strided((3, 8), (2**31, 1), dtype=torch.bfloat16, device="meta")
    assert set(wb.inspect(wb.softmax, x, vector_bits=128)[0].loads) == {128}
