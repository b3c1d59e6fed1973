"""What the Triton softmax compiles to. None of this needs a GPU."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.softmax_cases import assert_gradient, assert_softmax, gradient_of
from workbench.triton_support import targets

pytest.importorskip("triton")

TARGETS = ["sm_90", "sm_100", "gfx942", "gfx950"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WIDTHS = [(d, bits) for d in DTYPES for bits in (16, 32, 64, 128) if bits >= 8 * d.itemsize]


def compiled(target, dtype, cols, skip=0, rows=64, **options):
    x = torch.empty(rows * cols + skip, dtype=dtype, device="meta")[skip:].view(rows, cols)
    (code,) = wb.inspect(wb.softmax, x, target=target, **options)
    return code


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
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_widths_hold_for_tiny_rows_at_their_least_alignment(bits, target):
    code = compiled(target, torch.bfloat16, 8, skip=bits // 16, rows=512, vector_bits=bits)
    assert set(code.loads) == set(code.stores) == {bits}


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
@pytest.mark.parametrize("bits", [16, 32, 64])
def test_widths_hold_in_a_split_row(bits, target):
    code = compiled(target, torch.bfloat16, 65536, skip=bits // 16, vector_bits=bits)
    assert (code.name, code.load_bits) == ("softmax_split", bits)
    assert {bits} <= set(code.loads) <= {bits, 32}  # The board's words are 32 bits.
    assert {bits} <= set(code.stores) <= {bits, 32}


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
@pytest.mark.parametrize("cols", [64, 32767, 32768, 1048576, 1048577])
def test_no_default_spills_or_unrolls_without_bound(cols, dtype, target):
    code = compiled(target, dtype, cols)
    assert code.assembly.count("\n") < 10_000  # Longer code is slow to compile.
    assert code.spill_bytes == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cols", [16384, 16385, 65536, 65537])
def test_scalar_loads_do_not_spill(cols, target):
    assert compiled(target, torch.bfloat16, cols, rows=512, vector_bits=16).spill_bytes == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_vocabulary_of_50257_is_loaded_128_bits_at_a_time(dtype, target):
    code = compiled(target, dtype, 50257)
    assert set(code.loads) <= {128, 32, 8 * dtype.itemsize}  # The edges, and the next ticket.
    assert code.load_bits == max(code.stores) == 128
    assert (code.spill_bytes, code.warnings) == (0, ())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cols", [1000, 16383, 50257, 151936])
def test_the_backward_is_one_kernel_of_wide_loads(cols, dtype, target):
    x = torch.empty(64, cols, dtype=dtype, device="meta")
    _, code = wb.inspect(gradient_of, x, torch.empty_like(x), target=target)
    assert code.name.startswith("softmax_backward")
    assert (code.load_bits, max(code.stores), code.spill_bytes) == (128, 128, 0)
    assert not code.warnings


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cols", [4097, 50257])
def test_emulated_checks_and_counts(cols, target):
    with wb.emulate(target) as gpu:
        x, g = (torch.randn(9, cols, device="cuda").bfloat16() for _ in range(2))
        gradient_of(row := x[:1], g[:1])  # Its programs all run at once, so none rereads.
        wb.softmax(row, vector_bits=16)
        y, gradient = gradient_of(x, g)
        in_place = x.clone()
        wb.softmax(in_place, out=in_place)
    assert not gpu.findings
    assert_softmax(in_place, x)
    assert_gradient(gradient, y, g)
    forward, backward, scalar, *_ = gpu.launches.itertuples()
    assert forward.bytes_read == pytest.approx(row.nbytes, rel=0.01)
    assert backward.bytes_read == pytest.approx(2 * row.nbytes, rel=0.01)
    for each in (forward, backward):
        assert each.bytes_written == pytest.approx(row.nbytes, rel=0.01)
    assert forward.load_instructions < scalar.load_instructions / 3


@pytest.mark.parametrize("resident", [1, 3])
def test_a_split_row_finishes_on_a_small_card(monkeypatch, resident):
    """Programs then take over others' segments, which must change no bit, in place either."""
    x, g = torch.randn(2, 3, 40001).unbind()

    def results():
        with wb.emulate("sm_90") as gpu:
            y, gradient = gradient_of(x.cuda(), g.cuda())
            wb.softmax(in_place := x.cuda(), out=in_place)
        assert not gpu.findings
        return (y, gradient, in_place), gpu.launches.bytes_read

    usual, read_once = results()
    card = replace(
        targets.TARGETS["sm_90"], multiprocessors=resident, programs_per_multiprocessor=1
    )
    monkeypatch.setitem(targets.TARGETS, "sm_90", card)
    crowded, read_again = results()
    assert (read_again > 1.1 * read_once).all()
    assert all(map(torch.equal, crowded, usual))
    assert_softmax(usual[0], x)
    assert_gradient(usual[1], usual[0], g)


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
