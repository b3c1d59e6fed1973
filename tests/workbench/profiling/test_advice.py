"""A kernel that is slow in one way gets that advice first, and its fixed twin gets none."""

import linecache

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import workbench as wb
from tests import slow_kernels as slow
from tests.slow_kernels import CASES, meta

ON_AMD = ["a flat transpose", "rows of 5001", "loaded offsets", "a while loop", "few large tiles"]


def source_at(advice):
    return linecache.getline(advice.file, advice.line)


def kinds(profile):
    return [each.kind for each in profile.advice]


@pytest.mark.parametrize(
    ("name", "target"), [*((x, "sm_90") for x in CASES), *((x, "gfx942") for x in ON_AMD)]
)
def test_the_first_advice_is_the_known_one_and_the_fix_removes_it(name, target):
    case = CASES[name]
    first = wb.profile(case.call, meta, True, target=target, programs=16).advice[0]
    assert first.kind == case.kind
    assert case.at in source_at(first)
    assert case.says in first.message
    assert wb.profile(case.call, meta, False, target=target, programs=16).advice == []


def test_eight_rows_in_a_large_tile_are_masked_and_underfill():
    profile = wb.profile(slow.matmul, meta(8, 1024), meta(1024, 4096), (128, 256, 64), num_warps=8)
    messages = {each.kind: each.message for each in profile.advice}
    assert set(messages) == {"masked_work", "underfilled"}
    assert "94%" in messages["masked_work"]
    assert "Lower BLOCK_M to 16" in messages["masked_work"]
    assert "16 programs for 132 multiprocessors" in messages["underfilled"]
    assert profile.lines.set_index("op").masked_share["dot"] == 120 / 128


def test_no_dot_is_asked_for_fewer_than_16_rows():
    assert kinds(wb.profile(slow.matmul, meta(8, 256), meta(256, 8192), (16, 64, 64))) == []


def test_a_last_wave_that_is_nearly_empty():
    profile = wb.profile(slow.matmul, meta(7 * 128, 4096), meta(4096, 19 * 128), (128, 128, 32))
    (advice,) = profile.advice
    assert advice.kind == "underfilled"
    assert "its last wave has 1." in advice.message


def test_a_load_that_is_too_narrow_to_pipeline_comes_before_its_loop():
    profile = wb.profile(slow.matmul, meta(2048, 1001), meta(1024, 2048), programs=4)
    assert kinds(profile) == ["narrow_access", "not_pipelined"]
    assert "K = 1001" in profile.advice[0].message
    assert f"line {profile.advice[0].line} moves 16 bits" in profile.advice[1].message


def test_an_argument_that_is_aligned_enough_is_tried_as_a_constant():
    (first, _) = wb.profile(slow.rms_norm, meta(256, 5000)).advice
    assert "Compiled with row_stride and width constant, it moves 128 bits" in first.message


def test_a_hint_is_advised_only_if_the_real_addresses_keep_it():
    x = torch.zeros(1 << 18, dtype=torch.float16)
    true, false = (wb.profile(slow.segments, x, torch.arange(64) * n).advice[0] for n in (8, 9))
    assert "tl.multiple_of(…, 8). Compiled so, it moves 128 bits" in true.message
    assert "say so" not in false.message
    assert "peel" in false.message


@triton.jit
def wrapped_kernel(x_ptr, out_ptr, n, HINTS: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    offsets = index ^ (n * 1024)
    if HINTS:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, 8), 8)
    tl.store(out_ptr + index, tl.load(x_ptr + offsets))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_advised_hints_are_true_and_work_as_written(target):
    def call(x, hints):
        wrapped_kernel[(4,)](x, torch.empty_like(x), 2, hints, num_warps=2)

    (advice,) = wb.profile(call, meta(4096), False, target=target).advice
    assert "the ^ at line" in advice.message
    assert "tl.max_contiguous(tl.multiple_of(offsets, 8), 8). Compiled so, it moves 128" in str(
        advice
    )
    assert wb.profile(call, meta(4096), True, target=target).advice == []
    with wb.emulate(target) as gpu:
        call(torch.ones(4096, dtype=torch.float16, device="cuda"), True)
    assert not gpu.findings


@triton.jit
def peeled_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    start, edge = tl.program_id(0) * width, tl.arange(0, 8)
    first, end = (start + 7) // 8 * 8, (start + width) // 8 * 8
    body = first + tl.arange(0, BLOCK)
    tl.store(out_ptr + body, 2 * tl.load(x_ptr + body, body < end), body < end)
    head, tail = start + edge, end + edge
    tl.store(out_ptr + head, 2 * tl.load(x_ptr + head, head < first), head < first)
    is_in = tail < start + width
    tl.store(out_ptr + tail, 2 * tl.load(x_ptr + tail, is_in), is_in)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_peeling_is_a_way_out_of_an_odd_width(target):
    x = meta(512, 5001)
    assert "end // 8 * 8" in wb.profile(slow.rms_norm, x, target=target).advice[0].message
    profile = wb.profile(peeled_kernel[(512,)], x, torch.empty_like(x), 5001, 8192, target=target)
    assert profile.advice == []
    assert profile.lines.query("op == 'load'").vector_bits.tolist() == [128, 16, 16]


@triton.jit
def widen_kernel(x_ptr, w_ptr, out_ptr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + index, tl.load(x_ptr + index) * tl.load(w_ptr + index))


def test_two_vectors_side_by_side_in_a_thread_are_no_scattering():
    """Beside 8 halves a thread holds 8 floats, so each load of those uses half of each sector."""
    x, w = meta(1 << 18), meta(1 << 18, dtype=torch.float32)
    profile = wb.profile(widen_kernel[(256,)], x, w, torch.empty_like(x))
    loads = profile.lines.query("op == 'load'")
    assert (loads.sectors.sum(), loads.ideal_sectors.sum()) == ((2 + 8) << 13, (2 + 4) << 13)
    assert profile.advice == []


@triton.jit
def gather_kernel(x_ptr, index_ptr, out_ptr):
    own = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + own, tl.load(x_ptr + tl.load(index_ptr + own)))


def test_a_gather_is_judged_by_its_real_indices():
    x, order = torch.zeros(1 << 14), torch.randperm(1 << 14, generator=torch.manual_seed(0))
    (advice,) = wb.profile(gather_kernel[(16,)], x, order.int(), x.clone()).advice
    assert advice.kind == "uncoalesced"
    assert "its indices are loaded" in advice.message
    assert "uncoalesced" not in kinds(
        wb.profile(gather_kernel[(16,)], x, order.sort()[0], x.clone())
    )


@triton.jit
def descriptor_kernel(source, out_ptr, IS_MADE_HERE: tl.constexpr):
    if IS_MADE_HERE:
        source = tl.make_tensor_descriptor(source, [4096, 64], [64, 1], [64, 64])
    index = tl.program_id(0) * 4096 + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tl.store(out_ptr + index, source.load([tl.program_id(0) * 64, 0]))


def test_a_descriptor_from_the_host_is_narrow_only_without_tma():
    x, launch = meta(4096, 64), descriptor_kernel[(64,)]
    given = TensorDescriptor.from_tensor(x, [64, 64]), torch.empty_like(x)
    with_tma = wb.profile(launch, *given, False, target="sm_90")
    assert (with_tma.advice, with_tma.lines.limited_by[0]) == ([], "TMA")
    assert "sm_80 has no TMA" in wb.profile(launch, *given, False, target="sm_80").advice[0].message
    assert wb.profile(launch, x, given[1], True, target="sm_80").advice == []


@triton.jit
def row_sums_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    total = 0.0
    for start in range(0, width, BLOCK):
        at = x_ptr + tl.program_id(0) * width + start
        total += tl.load(at) if BLOCK == 1 else tl.sum(tl.load(at + tl.arange(0, BLOCK)))
    tl.store(out_ptr + tl.program_id(0), total)


def test_a_loop_over_single_elements_is_told_to_take_blocks():
    x, out = meta(1024, 1024, dtype=torch.float32), meta(1024, dtype=torch.float32)
    single, few, whole = (
        wb.profile(row_sums_kernel[(1024,)], x, out, 1024, block, programs=4).advice
        for block in (1, 32, 1024)
    )
    assert "1,048,576 times. Give each iteration a block" in single[0].message
    assert few[0].message.endswith("Use a tile of 512 elements.")  # One warp would be no wider.
    assert whole == []


@triton.jit
def pair_max_kernel(x_ptr, out_ptr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(
        out_ptr + index, tl.maximum(tl.load(x_ptr + 2 * index), tl.load(x_ptr + 2 * index + 1))
    )


def test_pairs_are_to_be_split_even_where_a_thread_holds_several():
    (first,) = wb.profile(pair_max_kernel[(64,)], meta(1 << 17), meta(1 << 16)).advice
    assert "lanes are 32 bytes apart" in first.message
    assert "tl.split" in first.message


def test_a_trial_that_does_not_compile_is_silent(capsys):
    x = meta(4096, 4096)
    profile = wb.profile(slow.matmul, x, x, (256, 256, 32), num_warps=8, programs=2)
    assert "more warps did not help" in profile.advice[0].message
    assert capsys.readouterr().out == ""
