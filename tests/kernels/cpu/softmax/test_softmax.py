"""Each Numba softmax kernel against float64, at the shapes where its loops change."""

import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.softmax_cases import assert_gradient, assert_softmax, gradient_of
from workbench.kernels.cpu.runtime import launch, record_launches
from workbench.kernels.cpu.simd import BEST_ISA, HOST_ISAS
from workbench.kernels.cpu.softmax import plan
from workbench.ops.numba_softmax import forget_plans, numba_backward, numba_softmax

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def hard_rows(rows, width, dtype):
    """Wide-ranging values, with masked, NaN and infinite rows between ordinary ones."""
    x = torch.randn(rows, width, dtype=torch.float64) * 8 + 100 * torch.randn(rows, 1)
    x[1, : width // 2] = x[2] = x[3] = -torch.inf
    x[3, -1], x[4, width // 2], x[5, 0] = torch.nan, torch.inf, -torch.nan
    return x.to(dtype)


def online(x, masked_rows="nan", out=None):
    out = torch.empty_like(x) if out is None else out
    numba_softmax(x, out, x.ndim - 1, None, masked_rows == "zero", algorithm="online")
    return out


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [
        (dtype, bits)
        for dtype in DTYPES
        for bits in (16, 32, 64, 128, 256, 512)
        if 8 * dtype.itemsize <= bits <= BEST_ISA.vector_bits
    ],
    ids=str,
)
def test_every_tail_at_every_vector_width(dtype, bits):
    lanes = bits // (8 * dtype.itemsize)
    is_widest = bits == BEST_ISA.vector_bits  # Narrower rows are other kernels to compile.
    widths = range(1, 96 + 5 * lanes) if is_widest else range(lanes, 9 * lanes + 2)
    for width in [*widths, 5000]:
        x, mode = hard_rows(7, width, dtype), ("nan", "zero")[width % 2]
        guarded = torch.full((9, width + 2), 7.0, dtype=dtype)
        out = wb.softmax(x, out=guarded[1:-1, 1:-1], vector_bits=bits, masked_rows=mode)
        assert_softmax(out, x, masked_rows=mode)
        assert (guarded == 7).sum() == guarded.numel() - out.numel()


@each_dtype
@pytest.mark.parametrize("algorithm", ["rows", "online", "columns"])
@pytest.mark.parametrize("isa", HOST_ISAS, ids=lambda isa: isa.name)
def test_every_algorithm_in_every_instruction_set(configured, isa, algorithm, dtype):
    for width in (128, 141, 5001):
        x = hard_rows(70, width, dtype)
        x = x.T.contiguous().T if algorithm == "columns" else x
        out = torch.empty_like(x)
        with configured("SOFTMAX", isa=isa), record_launches() as launches:
            numba_softmax(x, out, 1, None, False, algorithm)
        name, access = launches[0].name, launches[0].kinds["x"]
        assert (name, 8 * access.itemsize * access.lanes) == (
            f"softmax_{algorithm}",
            isa.vector_bits,
        )
        assert dtype != torch.float16 or access.isa.converts_f16 == isa.converts_f16
        assert_softmax(out, x)


@each_dtype
@pytest.mark.parametrize("isa", HOST_ISAS, ids=lambda isa: isa.name)
def test_the_fused_backward_at_every_tail(configured, isa, dtype):
    with configured("SOFTMAX", isa=isa):
        for rows, width in [*((7, n) for n in range(32, 170)), (1, 64), (70, 5001)]:
            x = hard_rows(7, width, dtype) if rows == 7 else torch.randn(rows, width).to(dtype)
            g = (torch.randn(rows, width) + 1).to(dtype)
            with record_launches() as launches:
                y, found = gradient_of(x, g)
            assert launches[-1].name == "softmax_backward"
            assert_gradient(found, y, g)


@pytest.mark.parametrize("width", [1, 7, 33])
def test_the_backward_stays_inside_its_tensors(width):
    y, g, out = (each[1:-1] for each in torch.full((3, 7, width), torch.nan))
    y.copy_(torch.randn(5, width).softmax(-1))
    numba_backward(y, g.normal_(), out)
    assert_gradient(out, y, g)
    assert out._base[2, [0, -1]].isnan().all()


def test_the_backward_keeps_a_long_sum_accurate():
    x, g = torch.zeros(2, 1 << 21), torch.full((2, 1 << 21), 1.1)
    y, found = gradient_of(x, g)
    assert_gradient(found, y, g)


@pytest.mark.parametrize("streams", [False, True])
def test_short_rows_in_any_number(streams, monkeypatch):
    monkeypatch.setattr(plan, "cache_bytes", lambda threads: {3: 0 if streams else 1 << 40})
    forget_plans()
    for rows in (*range(6, 36), 1027):
        x = hard_rows(rows, 64, torch.float32)
        guarded = torch.full((rows + 2, 80), 7.0)
        with record_launches() as launches:
            assert_softmax(wb.softmax(x, out=guarded[1:-1, :64]), x)
        assert (launches[0].name, launches[0].kinds["out"].stream) == (
            "softmax_short_rows",
            streams,
        )
        assert (guarded == 7).sum() == guarded.numel() - x.numel()
    forget_plans()


def test_gathered_rows_take_both_passes():
    for x in (mixed_rows(6, torch.float32)[:, ::2], mixed_rows(90, torch.float32)[:, ::2]):
        assert_softmax(wb.softmax(x), x)


def test_other_tile_sizes(configured):
    x = hard_rows(70, 333, torch.float32)
    with configured("SOFTMAX", registers_per_step=3, elements_per_thread=1, panel_columns=16):
        assert_softmax(wb.softmax(x), x)
        assert_softmax(wb.softmax(x, 0), x, 0)


@pytest.mark.parametrize("algorithm", ["columns", "fastest"])
def test_an_algorithm_that_cannot_run_is_refused(algorithm):
    with pytest.raises(ValueError, match=f"algorithm = '{algorithm}'"):
        numba_softmax(torch.ones(64, 64), torch.empty(64, 64), 1, None, False, algorithm)


@each_dtype
def test_columns_kernel(dtype):
    # 70 rows pass a change of sum; 2100 columns make several panels, the last with a tail.
    for height, columns, mode in ((1, 64, "nan"), (70, 33, "zero"), (70, 2100, "nan")):
        x = hard_rows(columns, height, dtype).T.contiguous()
        result = x.clone()
        with record_launches() as launches:
            wb.softmax(result, 0, out=result, masked_rows=mode)
        assert launches[0].name == "softmax_columns"
        assert_softmax(result, x, 0, masked_rows=mode)


@each_dtype
def test_online_kernel(dtype):
    for width, mode in ((32, "nan"), (77, "zero"), (9001, "zero"), (20000, "nan")):
        x = hard_rows(6, width, dtype)
        assert_softmax(online(x, mode), x, masked_rows=mode)
        for row in x.repeat(1, 5):  # alone, a row is cut into segments
            result = row.clone()
            assert_softmax(online(result, mode, out=result), row, masked_rows=mode)


@pytest.mark.parametrize("step", [1, 3])
def test_online_kernel_gathers(step):
    for width in (3, 100_003):
        x = torch.randn(width * step)[::step]
        assert_softmax(online(x), x)


@each_dtype
@pytest.mark.parametrize("width", [65537, 1048577])
def test_wide_rows_are_right_to_the_last_element(dtype, width):
    x = torch.randn(2, width).to(dtype)
    x[:, -1] = 12
    assert_softmax(wb.softmax(x), x)


@pytest.mark.parametrize(
    ("shape", "dim"), [((1, 1048577), 1), ((2, 1048576), 1), ((131073, 16), 0)]
)
def test_long_sums_stay_accurate(shape, dim):
    x = torch.full(shape, -1.0)
    x.select(dim, 0).zero_()
    assert_softmax(wb.softmax(x, dim), x, dim, relative_error=2e-6)


@pytest.mark.parametrize("shape", [(512, 1024), (8, 131072), (1, 1 << 21), (4096, 10)])
def test_normal_f32_input_is_within_2e_6(shape):
    x = torch.randn(shape)
    assert_softmax(wb.softmax(x), x, relative_error=2e-6)


@each_dtype
def test_the_whole_range_of_exp(dtype):
    x = torch.zeros(2500, 101, dtype=torch.float64)
    x[:, 1:] = -torch.rand(2500, 100) * (800 if dtype == torch.float64 else 110)
    assert_softmax(wb.softmax(x.to(dtype)), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bit_results_are_rounded_to_nearest(dtype):
    x = torch.randn(64, 1000).to(dtype)
    assert (wb.softmax(x) == x.double().softmax(-1).to(dtype)).double().mean() > 0.97


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_streaming_stores_and_their_unaligned_fallback(dtype, monkeypatch):
    monkeypatch.setattr(plan, "cache_bytes", lambda threads: {3: 0})
    x, buffer = hard_rows(41, 1056, dtype), torch.empty(41 * 1056 + 1, dtype=dtype)
    with record_launches() as launches:
        for out in (buffer[:-1], buffer[1:]):
            assert_softmax(wb.softmax(x, out=out.view(x.shape)), x)
        g = torch.randn_like(x)
        y, found = gradient_of(x, g)
    forget_plans()
    assert_gradient(found, y, g)
    assert [each.kinds["out"].stream for each in launches] == [True, False, True, True]


@pytest.mark.parametrize("width", [40, 100])
def test_offsets_past_32_bits(width):
    rows, stride = 32769, 65536
    untouched = mmap.mmap(-1, 2 * rows * stride)  # 4 GiB of addresses, of which few get memory
    x = torch.frombuffer(untouched, dtype=torch.bfloat16).view(rows, stride)[:, :width]
    values = torch.randn(rows, width).bfloat16()
    x.copy_(values)
    assert_softmax(wb.softmax(x, out=x), values)


def mixed_rows(width, dtype):
    """Runs and lone rows of each kind: in their window, out of it at one element, and masked."""
    x = torch.randn(60, width, dtype=torch.float64) * 3 - 100
    far = 400 if dtype == torch.float64 else 55
    for index, row in enumerate(x):
        kind, col = int(torch.randint(8, ())), index * 7 % width
        if kind < 4:
            row[col] += (far, -far, 512 * math.log(2), -torch.inf)[kind]
        elif kind == 4:
            row[col + 1 :] = (-torch.inf, torch.finfo(dtype).min)[index % 2]
    return x.to(dtype)


@each_dtype
@pytest.mark.parametrize("width", [45, 128, 141, 700])
def test_a_row_has_the_same_bits_whatever_its_neighbours(dtype, width):
    x, order = mixed_rows(width, dtype), torch.randperm(60)
    result = wb.softmax(x)
    assert_softmax(result, x)
    assert torch.equal(wb.softmax(x[order]), result[order])
    for count in (2, 3):
        assert torch.equal(wb.softmax(x[-count:]), result[-count:])
    assert torch.equal(wb.softmax(x, out=x), result)


@each_dtype
def test_both_edges_of_the_window_around_any_centre(dtype):
    edge = math.log(2) * (512 if dtype == torch.float64 else 64)
    centres = torch.tensor([0, -100, 7.3, 3e3, -32767, 32767, 32769, 6e4], dtype=torch.float64)
    offsets = torch.cat([sign * (edge + torch.linspace(-2, 2, 101)) for sign in (1, -1)])
    x = centres[:, None, None] - torch.rand(len(centres), len(offsets), 140)
    x[..., 1:20] += offsets[:, None]
    assert_softmax(wb.softmax(x.to(dtype)), x.to(dtype))


@each_dtype
def test_no_outlier_wraps_around_into_the_window(dtype):
    """A position keeps only an exponent's low bits, so try every binade, and every multiple."""
    lowest = -(2.0 ** (52 if dtype == torch.float64 else 23)) * math.log(2)
    powers = 2.0 ** torch.arange(5, 128, dtype=torch.float64)
    near_zero = [lowest / parts * (1 - 1 / powers[:24] * 32) for parts in (1, 4)]
    multiples = 64 * math.log(2) * torch.arange(-64, 65)
    outliers = torch.cat([powers, -powers, *near_zero, multiples])
    x = torch.randn(len(outliers), 2, 140, dtype=torch.float64)  # A quick row precedes each.
    x[:, 1, 9] = outliers
    assert_softmax(wb.softmax(x.to(dtype)), x.to(dtype))


@each_dtype
def test_what_hides_in_a_masked_end_is_found(dtype):
    x = torch.randn(5, 200).to(dtype)
    x[:, 20:] = x[4, 0] = -torch.inf
    x[0, 150], x[1, 150], x[2, 150], x[3, 150] = torch.nan, torch.inf, 90, x[3, 0] - 70
    assert_softmax(wb.softmax(x), x)


@each_dtype
def test_equal_values_give_exact_fractions(dtype):
    x = (30 * torch.randn(200, 1)).to(dtype).repeat(1, 128)
    assert (wb.softmax(x) == 1 / 128).all()
    x[:, 1:] = -torch.inf
    assert (wb.softmax(x)[:, 0] == 1).all()


def test_scratch_is_a_row_a_thread(monkeypatch):
    asked, scratch = [], launch.borrow
    monkeypatch.setattr(launch, "borrow", lambda size: asked.append(size) or scratch(size))
    wb.softmax(torch.randn(512, 4096))
    assert 0 < max(asked) <= torch.get_num_threads() * 2 * 4096 * 4


@given(st.data())
def test_any_rank_axis_and_strides(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 9, 34]), min_size=1, max_size=4))

    def view():
        steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in shape]
        order = data.draw(st.permutations(range(len(shape))))
        stored = torch.randn([shape[axis] * steps[axis] for axis in order])
        restored = stored.permute([order.index(axis) for axis in range(len(shape))])
        return restored[tuple(slice(None, None, step) for step in steps)]

    x, dim = view(), data.draw(st.integers(0, len(shape) - 1))
    assert_softmax(wb.softmax(x, dim, out=view()), x, dim)
