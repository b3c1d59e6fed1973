"""The fast GEMM in each instruction set of this CPU, and the slow loop, against exact fractions."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.mx_oracle import FORMATS, assert_same_bits, exact_gemm, from_terms, random_operand
from tests.simd_harness import GEMM_ISAS
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.runtime import record_launches
from workbench.kernels.cpu.simd import INSTRUCTION_SETS

ONE, MINUS_ONE = 2, 10


@pytest.fixture(params=[*(isa.name for isa in GEMM_ISAS), "slow"], scope="module")
def gemm(request):
    if request.param == "slow":
        return partial(wb.mx.gemm, method="slow")
    usual = defaults.gemm_mxfp4(INSTRUCTION_SETS[request.param])
    configs = [replace(usual, min_rows_to_pack=rows) for rows in (1, 1 << 20)]

    def tiled_and_thin(*operands, **options):
        results = []
        for config in configs:
            with mock.patch.object(defaults, "GEMM_MXFP4", config):
                results.append(wb.mx.gemm(*operands, **options))
        assert_same_bits(*results)
        return results[0]

    return tiled_and_thin


def assert_exact(gemm, a, b, dtypes=FORMATS):
    for dtype in dtypes:
        assert_same_bits(gemm(a, b, out_dtype=dtype), exact_gemm(a, b, dtype))


@pytest.mark.parametrize("spread", [0, 3, 4, 6, 9, 12, 17, 20, 60, 254])
def test_spreads_that_need_each_accumulator(gemm, spread):
    # 7 rows leave a ragged tile; 19 columns a ragged panel; 1088 elements a second chunk.
    low = 127 - spread // 2
    a, b = (random_operand((rows, 1088), low, low + spread) for rows in (7, 19))
    assert_exact(gemm, a, b)


@pytest.mark.parametrize("k", [32, 1024, 4096])
def test_the_largest_sums_at_every_accumulators_edge(gemm, k):
    def sixes(spread, byte):
        scales = torch.full((2, k // 32), 100 + spread, dtype=torch.uint8)
        scales[:, 0] = 100
        data = torch.full((2, k // 2), byte, dtype=torch.uint8)
        data[:, 0] = 0x01  # an odd lowest bit, which any rounding would lose
        return wb.mx.MXTensor(data, scales)

    for total in range(42):
        for b_spread in {0, min(total, 14), min(total, 15), total}:
            a, b = sixes(total - b_spread, 0x77), sixes(b_spread, 0xFF if total % 2 else 0x77)
            assert_exact(gemm, a, b, [torch.float64])


@pytest.mark.parametrize("k", [1 << 17, (1 << 17) + 32, 1 << 18, (1 << 18) + 32])
def test_the_largest_folded_sums_at_the_longest_k(gemm, k):
    scales = torch.full((1, k // 32), 130, dtype=torch.uint8)
    scales[0, 0] = 127
    for byte, sign in ((0x77, 1), (0xFF, -1)):
        a, b = (wb.mx.MXTensor(torch.full((1, k // 2), x).byte(), scales) for x in (0x77, byte))
        assert gemm(a, b, out_dtype=torch.float64).item() == sign * 36 * (32 + 64 * (k - 32))


def test_columns_on_both_sides_of_needing_their_starts(gemm):
    """Against sixes at the largest fold, 16 elements that sum past 74.5 overflow an int16."""
    a = wb.mx.MXTensor(torch.full((4, 32), 0x77).byte(), torch.tensor([[127, 130]] * 4).byte())
    for sixes in range(17):
        for sign in (0, 8):
            codes = torch.tensor([7] * 2 * sixes + [6] * (32 - 2 * sixes)).repeat(3, 2) | sign
            data = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
            assert_exact(gemm, a, wb.mx.MXTensor(data, a.scales[:3]), [torch.float64])


@pytest.mark.parametrize("low", [52, 65, 176, 180])
def test_whole_float32_tiles_round_once_at_any_scale(gemm, low):
    """The sums pass 2^24 units, and the outer scales make them subnormal or infinite."""
    a, b = (random_operand((rows, 1 << 15), low, low + 3) for rows in (12, 64))
    a.data.bitwise_and_(0x77).bitwise_or_(0x40)
    b.data[:32].bitwise_and_(0x77).bitwise_or_(0x40)
    a.data[1, 1:], a.scales[1, 0], b.scales[:, 0] = 0, low, low
    exact = a.dequantize(torch.float64) @ b.dequantize(torch.float64).T
    assert_same_bits(gemm(a, b), (exact + 0).float())


@pytest.mark.parametrize("most_tiles", [2, 128])
def test_ragged_groups_take_one_launch_of_each_kernel(configured, most_tiles):
    counts = torch.tensor([5, 0, 1, 41, 3, 0, 12, 2, 4])
    a, b = random_operand((68, 96), 124, 129), random_operand((len(counts), 70, 96), 125, 128)
    terms = {"offsets": counts.cumsum(0), "bias": torch.randn(len(counts), 1, 70)}
    for options in ({"offsets": terms["offsets"]}, {**terms, "row_scale": torch.randn(68)}):
        with configured("GEMM_MXFP4", max_tiles_per_task=most_tiles), record_launches() as launches:
            found = wb.mx.gemm(a, b, **options)
        assert [each.name for each in launches] == ["pack_a", "multiply", "multiply_thin"]
        assert_same_bits(found, wb.mx.gemm(a, b, method="slow", **options))


def test_strips_of_a_broadcast_operand(configured):
    a, b = random_operand((2, 1, 27, 64), 125, 129), random_operand((3, 20, 64), 125, 129)
    with configured("GEMM_MXFP4", max_tiles_per_task=2):
        assert_same_bits(wb.mx.gemm(a, b), wb.mx.gemm(a, b, method="slow"))


def test_folded_tiles_and_panels_beside_others(gemm):
    a, b = random_operand((20, 224), 125, 128), random_operand((150, 224), 125, 128)
    a.scales[7, 2], a.scales[19, 0], b.scales[70, 6], b.scales[149, 1] = 121, 0, 133, 145
    a.scales[1, 3] = b.scales[2, 4] = 0  # Blocks of zeros, whose scales do not count.
    a.data[1, 48:64] = b.data[2, 64:80] = 0x80
    assert_exact(gemm, a, b, [torch.float64])


@pytest.mark.parametrize("k", range(32, 320, 32))
def test_a_row_that_ends_inside_a_register(gemm, k):
    for spread in (3, 40):
        a, b = (random_operand((rows, k), 100, 100 + spread) for rows in (2, 5))
        assert_exact(gemm, a, b, [torch.float64])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int32])
def test_the_fused_epilogue_reads_terms_of_any_dtype_and_strides(gemm, dtype):
    def term(*shape):
        return (100 * torch.randn(shape, dtype=torch.float64)).to(dtype)

    m, n = 7, 131
    a, b = random_operand((2, m, 128), 125, 129), random_operand((n, 128), 125, 129)
    for c in (term(2, m, n), term(n, m).T, term(2, 1, 2 * n)[..., ::2], term(m, 1)):
        terms = {"c": c, "bias": term(n), "row_scale": term(m), "col_scale": term(2 * n)[::2]}
        options = {**terms, "alpha": 0.7, "beta": -1.3, "activation": "relu"}
        for out_dtype in FORMATS:
            expected = wb.mx.gemm(a, b, out_dtype=out_dtype, method="slow", **options)
            assert_same_bits(gemm(a, b, out_dtype=out_dtype, **options), expected)


@pytest.mark.parametrize("m", [1, 7])
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_an_epilogue_may_pass_every_range(gemm, dtype, m):
    sizes = [torch.inf, 1.7e308, 1e300, 2.0**128, 3.39e38, 65520.0, 65519.0, 1e-45, 5e-324]
    bias = torch.tensor([*sizes, *(-size for size in sizes), torch.nan], dtype=torch.float64)
    a, b = wb.mx.quantize(torch.zeros(m, 32)), wb.mx.quantize(torch.ones(len(bias), 32))
    found = gemm(a, b, bias=bias, out_dtype=dtype)
    assert_same_bits(found, wb.mx.gemm(a, b, bias=bias, out_dtype=dtype, method="slow"))
    assert found[:, [0, len(sizes)]].tolist() == m * [[torch.inf, -torch.inf]]


def test_cancellation_between_scales_far_apart(gemm):
    a = from_terms([(254, ONE), (0, ONE), (254, MINUS_ONE)])
    b = from_terms([(254, ONE), (0, 3), (254, ONE)])
    assert gemm(a, b, out_dtype=torch.float64).item() == 1.5 * 2.0**-254
    assert_exact(gemm, a, b)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("sign", [0, 8])
def test_ties_go_to_even_and_a_speck_breaks_them(gemm, dtype, sign):
    half = 127 - FORMATS[dtype][0]
    for last_place in ([], [(half + 1, ONE)]):
        for speck in ([], *([(at, code)] for at in (half - 20, 0) for code in (ONE, MINUS_ONE))):
            terms = [(127, ONE), (half, ONE), *last_place, *speck]
            a = from_terms([(byte, code ^ sign) for byte, code in terms])
            assert_exact(gemm, a, from_terms([(127, ONE)] * len(terms)), [dtype])


@pytest.mark.parametrize("low", [0, 52, 60, 112, 129, 187, 250])
def test_subnormal_and_overflowing_outputs(gemm, low):
    assert_exact(gemm, *(random_operand((6, 32), low, low + 4) for _ in "ab"))


def test_scales_that_f32_cannot_decode(gemm):
    a = wb.mx.MXTensor(torch.full((1, 16), 0x77).byte(), torch.tensor([[254]]).byte())
    b = wb.mx.MXTensor(torch.full((1, 16), 0x22).byte(), torch.tensor([[0]]).byte())
    assert gemm(a, b).item() == 192


def test_an_exact_zero_is_positive(gemm):
    for terms in ([(127, 8)], [(127, ONE), (127, MINUS_ONE)], [(0, 8), (200, 8)]):
        assert_exact(gemm, from_terms(terms), from_terms([(127, MINUS_ONE)] * len(terms)))


def test_byte_255_poisons_just_what_it_feeds(gemm):
    a, b = random_operand((6, 96)), random_operand((20, 96), 0, 254)
    a.scales[1, 2] = b.scales[17, 0] = 255
    a.data[1, 32:] = 0  # NaN even where the block's codes are zeros
    assert gemm(a, b, out_dtype=torch.float64).isnan().sum() == 20 + 6 - 1
    assert_exact(gemm, a, b)


def test_zero_blocks_beside_real_blocks_at_byte_zero(gemm):
    a, b = random_operand((6, 640)), random_operand((6, 640))
    a.scales[:, 3] = b.scales[:, 18] = a.scales[5] = 0
    a.data[:2, 48:64], a.data[2, 48:64], b.data[:3, 288:304], a.data[5] = 0, 0x88, 0, 0
    assert_exact(gemm, a, b)


@pytest.mark.parametrize(
    ("a_block", "b_block", "k"),
    [(32, 64, 128), (64, 32, 64), (16, 32, 96), (16, 16, 48), (2, 8, 200), (256, 2048, 4096)],
)
def test_different_blocks(gemm, a_block, b_block, k):
    a, b = random_operand((5, k), block=a_block), random_operand((3, k), block=b_block)
    assert_exact(gemm, a, b, [torch.float64])


@pytest.mark.parametrize("k", [1, 33, 1101])
def test_the_spare_nibble_of_an_odd_k_does_not_count(gemm, k):
    data = torch.randint(0, 256, (5, k // 2 + 1), dtype=torch.uint8)
    data[:, -1] |= 0x70
    a = wb.mx.MXTensor(data, None, shape=(5, k))
    assert_exact(gemm, a, a[:3], [torch.float32])


@given(st.data())
def test_any_operands(gemm, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    blocks = [2 ** data.draw(st.integers(1, 7)) for _ in "ab"]
    k = max(blocks) * data.draw(st.integers(1, 5))
    operands = []
    for block, most_rows in zip(blocks, (9, 35), strict=True):
        low = data.draw(st.integers(0, 254))
        high = min(low + data.draw(st.sampled_from([0, 3, 9, 16, 30, 255])), 255)
        operands.append(random_operand((data.draw(st.integers(1, most_rows)), k), low, high, block))
    assert_exact(gemm, *operands, [data.draw(st.sampled_from(list(FORMATS)))])


def test_many_tasks_give_the_same_bits_on_any_number_of_threads():
    a, b = random_operand((530, 1056), 125, 129), random_operand((150, 1056), 125, 129)
    a.scales[::50, 0], a.scales[25::50, 1], b.scales[100, 5] = 105, 0, 111  # mixed accumulators
    expected, usual = wb.mx.gemm(a, b, method="slow"), torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            assert_same_bits(wb.mx.gemm(a, b), expected)
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("isa", GEMM_ISAS, ids=lambda isa: isa.name)
def test_the_config_chooses_the_instruction_set(configured, isa):
    a = random_operand((5, 64))
    with configured("GEMM_MXFP4", **vars(defaults.gemm_mxfp4(isa))), record_launches() as launches:
        wb.mx.gemm(a, a)
    assert [each.kinds["tile"].dot.isa for each in launches[-2:]] == [isa, isa]


OTHER_CONFIGS = {
    # LLVM splits the portable path's vectors, so a 512-bit CPU's indexing runs on any.
    "512 bits": vars(defaults.gemm_mxfp4(replace(INSTRUCTION_SETS["portable"], vector_bits=512))),
    "3 by 3": {"tile_rows": 3, "tile_registers": 3, "shifted_rows": 1, "chunk_subgroups": 16},
    "small tasks": {
        "min_tiles_per_task": 1,
        "max_tiles_per_task": 1,
        "packing_elements_per_task": 1,
        "products_per_thread": 1,
    },
    "int32": {"narrowest_accumulator": "int32"},
    "float64": {"narrowest_accumulator": "float64"},
    "wide": {"narrowest_accumulator": "wide"},
}


@pytest.mark.parametrize("name", OTHER_CONFIGS)
def test_other_configs_give_the_same_bits(configured, name):
    with configured("GEMM_MXFP4", **OTHER_CONFIGS[name]):
        for spread, block in ((2, 32), (2, 2), (14, 16), (100, 32)):
            a, b = (random_operand((rows, 1056), 100, 100 + spread, block) for rows in (7, 37))
            assert_exact(wb.mx.gemm, a, b, [torch.bfloat16, torch.float64])


@pytest.mark.parametrize(
    "change", [{"chunk_subgroups": 24}, {"narrowest_accumulator": "int16"}, {"shifted_rows": 5}]
)
def test_a_config_that_cannot_work_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        replace(defaults.GEMM_MXFP4, **change)
