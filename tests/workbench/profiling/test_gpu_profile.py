"""The counts and bounds of `wb.profile`: by hand, against the emulator, and as they are shown."""

import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests import slow_kernels as slow
from tests.slow_kernels import meta
from workbench.emulator import EmulationError
from workbench.emulator.counts.placement import owners_of
from workbench.emulator.ir import Type
from workbench.triton_support.targets import TARGETS

H100_GB_PER_S, H100_F16_TFLOPS = 3350, 989


def half(*shape):
    return torch.ones(shape, dtype=torch.float16)


def row(profile, op):
    (found,) = profile.lines[profile.lines.op == op].itertuples()
    return found


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (slow.flat_transpose, [(128, 64)]),
        (slow.rms_norm, [(24, 5001)]),
        (slow.matmul, [(80, 128), (128, 128)]),
    ],
)
def test_the_lines_add_up_to_the_emulators_counts(function, shapes, target):
    with wb.emulate(target) as gpu:
        function(*(half(*shape).cuda() for shape in shapes))
    (launch,) = gpu.launches.itertuples()
    for make in (half, meta):
        lines = wb.profile(function, *(make(*shape) for shape in shapes), target=target).lines
        loads = lines[lines.op == "load"]
        assert (lines.sectors.sum(), lines.flops.sum()) == (launch.sectors, launch.flops)
        assert loads.executed.sum() == launch.load_instructions
        assert lines.bytes.sum() == launch.bytes_read + launch.bytes_written


def test_the_two_transposes_by_hand():
    flat, tiled = (
        wb.profile(f, meta(512, 512)) for f in (slow.flat_transpose, slow.tiled_transpose)
    )
    assert (flat.lines.sectors.sum(), tiled.lines.sectors.sum()) == (278_528, 32_768)
    store = row(flat, "store")
    assert (store.sectors, store.ideal_sectors, store.executed) == (
        512**2,
        512**2 / 16,
        512**2 / 32,
    )
    assert (store.vector_bits, store.limited_by) == (16, "contiguity")
    (code,) = wb.inspect(slow.tiled_transpose, meta(512, 512))
    conversion = row(tiled, "convert_layout")
    assert (conversion.shared_bytes, conversion.bank_conflicts) == (code.shared_bytes, 0)


@pytest.mark.parametrize(
    ("x", "block", "bits", "limit"),
    [
        (meta(4096), 1024, 128, "128 bits"),
        (meta(4096), 512, 64, "elements a thread"),
        (meta(4095), 1024, 16, "mask"),
        (meta(4097)[1:], 1024, 16, "alignment"),
        (meta(4096)[1:], 1024, 16, "alignment and mask"),
    ],
)
def test_the_limit_that_binds_is_named(x, block, bits, limit):
    load = row(wb.profile(slow.scale, x, block), "load")
    assert (load.vector_bits, load.limited_by) == (bits, limit)
    assert bits == wb.inspect(slow.scale, x, block)[0].load_bits


@triton.jit
def two_calls_kernel(x_ptr, out_ptr):
    cols = tl.arange(0, 1024)
    aligned = slow.load_row(x_ptr, cols, 1024)
    shifted = slow.load_row(x_ptr + 1, cols, 1024)
    tl.store(out_ptr + cols, aligned + shifted)


def test_each_call_of_an_inlined_function_has_its_own_width():
    profile = wb.profile(two_calls_kernel[(1,)], meta(2048), meta(1024))
    first, second = profile.lines.query("op == 'load'").itertuples()
    assert (first.vector_bits, second.vector_bits) == (128, 16)
    assert first.line == second.line
    assert first.source.startswith("return tl.load")
    assert second.called_from == first.called_from + 1
    assert "def load_row" in repr(profile)
    assert "def two_calls_kernel" in repr(profile)


def test_a_production_shape_is_sampled_and_says_so():
    size = 16384
    profile = wb.profile(slow.matmul, meta(size, size), meta(size, size), (128, 128, 32))
    assert "scaled" in repr(profile)
    assert "scaled" in profile._repr_html_()
    assert row(profile, "dot").flops == 2 * size**3
    (bound,) = profile.bounds.itertuples()
    assert bound.programs_counted < bound.programs == 128**2
    assert bound.arithmetic_us == pytest.approx(2 * size**3 / H100_F16_TFLOPS / 1e6)
    assert bound.dram_us == pytest.approx(3 * 2 * size**2 / H100_GB_PER_S / 1e3)
    assert bound.limited_by == "arithmetic"
    assert wb.profile(slow.scale, meta(4096)).notes == ()


def test_sixteen_programs_are_bounded_by_one_multiprocessor():
    profile = wb.profile(slow.matmul, meta(8, 1024), meta(1024, 4096), (128, 256, 64), num_warps=8)
    (bound,) = profile.bounds.itertuples()
    one_program = 2 * 128 * 256 * 1024
    assert bound.least_us == pytest.approx(one_program / (H100_F16_TFLOPS / 132) / 1e6)
    assert bound.limited_by == "waves"


@triton.jit
def triangle_kernel(x_ptr):
    cols = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + cols)
    for _ in range(tl.program_id(0) * 100):
        x = x * x
    tl.store(x_ptr + cols, x)


def test_uneven_programs_are_bounded_by_the_longest():
    (bound,) = wb.profile(triangle_kernel[(133,)], torch.ones(133 * 1024)).bounds.itertuples()
    assert bound.waves_us == pytest.approx(132 * 100 * 1024 / (67 / 132) / 1e6)
    assert bound.dram_us == pytest.approx(2 * 4 * 133 * 1024 / H100_GB_PER_S / 1e3)


@triton.jit
def starts_kernel(starts_ptr, step):
    tl.store(starts_ptr + tl.program_id(0), tl.program_id(0) * step)


def test_indices_that_an_earlier_launch_writes_are_used_and_put_back():
    def call(x, starts):
        starts_kernel[(8,)](starts, 1025)
        slow.segments(x, starts)
        slow.segments(x, starts)

    starts = torch.zeros(8, dtype=torch.int64)
    profile = wb.profile(call, half(1 << 14), starts)
    load = profile.lines[profile.lines.source.str.startswith("x = ")]
    given = wb.profile(slow.segments, half(1 << 14), torch.arange(8) * 1025).lines
    assert load.sectors.tolist() == [2 * given.sectors[given.source.str.startswith("x = ")].item()]
    assert load.sectors.item() > 2 * 8 * 32 * 16  # Those of the zeros that it was given.
    assert profile.bounds.kernel.tolist() == ["starts_kernel", *["segments_kernel"] * 2]
    assert not starts.any()
    assert profile.notes == ()


def test_indices_without_values_are_named():
    profile = wb.profile(slow.segments, meta(1 << 14), meta(8, dtype=torch.int64))
    assert "depend on starts_ptr" in profile.notes[0]
    assert "addresses allow" not in repr(profile.advice)


@triton.jit
def tickets_kernel(next_ptr, x_ptr, count):
    ticket = tl.atomic_add(next_ptr, 1)
    while ticket < count:
        tl.store(x_ptr + ticket * 512 + tl.arange(0, 512), 1.0)
        ticket = tl.atomic_add(next_ptr, 1)


def test_a_kernel_that_its_own_writes_steer_is_run_in_earnest():
    counter, x = torch.zeros(1, dtype=torch.int32), torch.zeros(10 * 512)
    profile = wb.profile(tickets_kernel[(3,)], counter, x, 10)
    assert row(profile, "store").bytes == x.nbytes
    assert not counter.any()
    assert not x.any()


@triton.jit
def relay_kernel(board_ptr, x_ptr):
    ticket = tl.atomic_add(board_ptr, 1)
    tl.atomic_add(board_ptr + 65, tl.num_programs(0))  # Nothing depends on this one.
    tl.atomic_xchg(board_ptr + 1 + ticket, 1)
    while tl.atomic_or(board_ptr + 1 + (ticket ^ 1), 0) == 0:
        pass
    tl.store(x_ptr + ticket * 512 + tl.arange(0, 512), 1.0)


@pytest.mark.parametrize(("device", "programs"), [("meta", None), ("meta", 4), ("cpu", 4)])
def test_programs_that_wait_for_each_other_are_followed_to_their_end(device, programs):
    board, x = (
        torch.zeros(66, dtype=torch.int32, device=device),
        torch.zeros(64, 512, device=device),
    )
    profile = wb.profile(relay_kernel[(64,)], board, x, programs=programs)
    assert row(profile, "store").bytes == x.nbytes
    assert profile.lines[profile.lines.op == "atomic"].executed.max() <= 2 * 64
    assert profile.bounds.dram_us[0] == pytest.approx(x.nbytes / 3350e3, rel=0.01)
    assert "meet through board_ptr" in profile.notes[-1]
    assert not any("Pass real" in note for note in profile.notes)


def test_a_custom_operator_that_meta_tensors_pass_by_is_named():
    @torch.library.custom_op("profiled::fill", mutates_args=["x"])
    def fill(x: torch.Tensor) -> None:
        tickets_kernel[(1,)](torch.zeros(1, dtype=torch.int32), x, 1)

    with pytest.raises(EmulationError, match=r"fake form of the operator profiled\.fill"):
        wb.profile(fill, meta(512))
    assert wb.profile(fill, torch.zeros(512)).notes == ()


@triton.jit
def endless_kernel(x_ptr):
    while tl.load(x_ptr, volatile=True) == 0:
        tl.store(x_ptr + 1, 1)


def test_a_launch_that_cannot_be_counted_is_never_without_advice_in_silence():
    x = torch.zeros(2, dtype=torch.int32)
    with pytest.raises(EmulationError, match="endless_kernel was not counted"):
        wb.profile(endless_kernel[(1,)], x)


@pytest.mark.slow
def test_inductors_kernels():
    function = torch.compile(lambda x: (2 * x).relu())
    profile = wb.profile(function, half(1 << 16 | 1))
    assert profile.advice[0].kernel.startswith("triton_poi")
    assert "65537 is not a multiple" in profile.advice[0].message
    assert "tl.load(in_ptr0" in repr(profile)


def test_a_tuning_orders_its_survivors_by_their_bounds():
    def call(a, b, rows):
        return slow.matmul(a, b, (rows, 64, 32))

    tuning = wb.tune(
        call,
        {"rows": [128, 16, 64]},
        inputs=lambda: (torch.randn(128, 128).half(), torch.randn(128, 128).half()),
        reference=lambda a, b: a.double() @ b.double(),
        target="sm_90",
    )
    assert [x.kwargs["rows"] for x in tuning.triton_configs()] == [16, 64, 128]
    frame = tuning.frame
    for config in frame.itertuples():
        (bound,) = wb.profile(call, meta(128, 128), meta(128, 128), config.rows).bounds.itertuples()
        assert (config.least_us, config.bound_by) == (
            pytest.approx(bound.least_us),
            bound.limited_by,
        )
    assert frame.least_us.is_monotonic_increasing
    assert "3 of 3 remain" in repr(tuning)
    assert "waves" in repr(tuning)
    with pytest.raises(ValueError, match="was timed"):
        tuning.best()


def test_the_picture_has_a_box_for_each_sector():
    profile = wb.profile(slow.flat_transpose, meta(512, 512))
    for op, instructions, sectors in (("load", 4, 16), ("store", 8, 32)):
        ax = profile.plot_access(row(profile, op).line)
        assert [len(boxes.get_paths()) for boxes in ax.collections[::2]] == [sectors] * instructions
        plt.close(ax.figure)
    with pytest.raises(ValueError, match=f"line = 1 has no load .* {row(profile, 'load').line}"):
        profile.plot_access(1)
    with pytest.raises(ValueError, match="kernel = 'other' is unknown; use flat_transpose_kernel"):
        profile.plot_access(1, kernel="other")


@triton.jit
def markup_kernel(x_ptr):
    tl.store(x_ptr, 1)  # <img src=x> & $x$


def test_the_source_stays_text():
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(wb.profile(markup_kernel[(1,)], meta(1))._repr_html_())
    assert "img" not in tags
    assert "tl.store(x_ptr, 1)  # <img src=x> & $x$" in texts


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ([slow.scale_kernel], {}, TypeError, "bare Triton kernel"),
        ([3], {}, TypeError, "cannot be called"),
        ([slow.scale], {"target": "h100"}, ValueError, "target = 'h100' is unknown"),
        ([slow.scale], {"programs": 0}, ValueError, "programs = 0"),
        ([slow.scale], {"programs": 2.5}, TypeError, "programs = 2.5"),
        ([torch.relu, torch.ones(1)], {}, ValueError, "launched no Triton kernel"),
    ],
)
def test_wrong_arguments(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        wb.profile(*arguments, **keywords)


@pytest.mark.slowest
def test_other_projects_kernels():
    command = [sys.executable, "-m", "tests.profile_checks", "sm_90"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def test_a_tile_that_has_a_larger_tiles_linear_layout():
    """Blackwell's attention converts a column of 64 in the layout of the tile that it scales."""
    bases = (
        "register = [[0, 1]], lane = [[1, 0], [2, 0], [4, 0], [8, 0], [16, 0]], warp = [[32, 0]]"
    )
    tile = Type((64, 1), "f32", None, f"#ttg.linear<{{{bases}, block = []}}>")
    owners = owners_of(tile, SimpleNamespace(target=TARGETS["sm_100"]))
    assert owners.ravel().tolist() == list(range(64))
