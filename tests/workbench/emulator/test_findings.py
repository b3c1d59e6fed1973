"""Each planted fault is found at its line, and its mended form is clean."""

from contextvars import copy_context

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import assert_finds, found, zeros


@triton.jit
def scaled_sum(x_ptr, scales_ptr, out_ptr, k, MASK_SCALES: tl.constexpr):
    index, blocks = tl.arange(0, 128), tl.arange(0, 4)
    x = tl.load(x_ptr + index, index < k, other=0).reshape(4, 32)
    scales = tl.load(scales_ptr + blocks, (blocks * 32 < k) | (not MASK_SCALES), other=1)
    tl.store(out_ptr, tl.sum(x * scales[:, None]))


def test_scales_past_the_tail_though_they_meet_only_zeros():
    def launch(masked):
        scaled_sum[(1,)](zeros(96), zeros(3), zeros(1), 96, masked)

    assert_finds(found(launch, False), "out_of_bounds", scaled_sum, "scales = ", "scales_ptr")
    assert not found(launch, True)


@triton.jit
def copy_rows(x_ptr, out_ptr, stride, width):
    columns = tl.arange(0, 16)
    x = tl.load(x_ptr + tl.program_id(0) * stride + columns, columns < width, other=0)
    tl.store(out_ptr + tl.program_id(0) * 16 + columns, x)


@pytest.mark.parametrize(
    ("view", "stride", "width", "first"),
    [
        (lambda x: x[:4, :10], 16, 16, 10),
        (lambda x: x[1:4], 16, 16, 48),
        (lambda x: x[:4, ::2], 16, 8, 1),
        (lambda x: x[4:], -16, 16, -16),
        (lambda x: x[:4, :10], 16, 10, None),
        (lambda x: x[2:6].T, 16, 16, None),
        (lambda x: x[1].expand(4, 16), 0, 16, None),
        (lambda x: x[0].unfold(0, 8, 2), 2, 8, None),
    ],
)
def test_outside_the_view(view, stride, width, first):
    findings = found(lambda: copy_rows[(4,)](view(zeros(8, 16)), zeros(4, 16), stride, width))
    if first is None:
        assert not findings
    else:
        finding = assert_finds(findings, "outside_view", copy_rows, "x = ", "x_ptr")
        assert (finding.severity, f"x_ptr[{first}]" in finding.message) == ("warning", True)


@triton.jit
def use_masked(x_ptr, index_ptr, out_ptr, n, HOW: tl.constexpr):
    lanes = tl.arange(0, 16)
    x = tl.load(x_ptr + lanes, lanes < n)
    index = tl.load(index_ptr + lanes, lanes < n)
    if HOW == "sum":
        tl.store(out_ptr, tl.sum(x))
    elif HOW == "store":
        tl.store(out_ptr + lanes, x)
    elif HOW == "address":
        tl.store(out_ptr + lanes, tl.load(x_ptr + index), lanes < n)
    elif HOW == "dot":
        square = x[:, None] + tl.zeros((16, 16), tl.float32)
        tl.store(out_ptr, tl.max(tl.dot(square.T, square * 0, input_precision="ieee")))
    elif HOW == "loop":
        for _ in range(tl.program_id(0) + 1):
            x = tl.flip(x, 0)
        tl.store(out_ptr + tl.program_id(0) * 16 + lanes, x, lanes < n)
    else:
        rows = x[:, None] + tl.zeros((16, 16), tl.float32)
        total = tl.sum(tl.dot(rows, tl.full((16, 16), 1.0, tl.float32), input_precision="ieee"), 1)
        picked = tl.load(x_ptr + index, (lanes < n) & (index >= 0), other=0)
        tl.store(
            out_ptr + lanes,
            total + tl.cumsum(x) + picked + tl.sum(tl.where(lanes < n, x, 0)),
            lanes < n,
        )


@pytest.mark.parametrize("how", ["sum", "store", "address", "dot", "loop", "harmless"])
def test_masked_lanes_without_other(how):
    def launch(n):
        programs = 3 if how == "loop" else 1
        use_masked[(programs,)](zeros(16), zeros(16, dtype=torch.int32), zeros(48), n, how)

    if how == "harmless":
        assert not found(launch, 9)
    else:
        name = "index" if how == "address" else "x"
        assert_finds(found(launch, 9), "masked_value", use_masked, f"{name} = ", f"{name}_ptr")
    assert not found(launch, 16)


@triton.jit
def mark_rows(out_ptr, stride, WIDE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    start = row * stride
    tl.store(out_ptr + start + tl.arange(0, 16), 1)


def test_an_offset_that_wraps():
    def launch(wide):
        mark_rows[(600_000,)](
            torch.empty(600_000, 4096, dtype=torch.int8, device="cuda"), 4096, wide
        )

    findings = found(launch, False, programs=8)
    assert (
        "2,457,595,904"
        in assert_finds(findings, "int32_overflow", mark_rows, "start =", "out_ptr").message
    )
    assert not found(launch, True, programs=8)


def test_inspect_sees_it_on_meta_tensors():
    x = torch.empty(600_000, 4096, device="meta")
    (warning,) = (
        w
        for w in wb.inspect(mark_rows[(600_000,)], x, 4096, False)[0].warnings
        if "Scalar" not in w
    )
    assert warning.startswith(
        f"Overflow: {__file__}:{mark_rows.starting_line_number + 3}: int32_overflow"
    )
    assert not any(
        "Overflow" in w for w in wb.inspect(mark_rows[(600_000,)], x, 4096, True)[0].warnings
    )


@triton.jit
def hashed(table_ptr, out_ptr):
    keys = tl.program_id(0) * 64 + tl.arange(0, 64)
    slots = (keys * 1_640_531_527 >> 8) & 15
    chance = (tl.rand(3, keys) * 15).to(tl.int32)
    tl.store(
        out_ptr + keys, tl.load(table_ptr + slots) + tl.load(table_ptr + chance) + keys * 2**30
    )


def test_a_hash_may_wrap():
    assert not found(lambda: hashed[(4,)](zeros(16), zeros(256)))


@triton.jit
def divide(y_ptr, out_ptr, HOW: tl.constexpr):
    lanes = tl.arange(0, 4)
    y = tl.load(y_ptr + lanes)
    result = 1000 << (32 - y) if HOW == "shift" else 3 // y
    if HOW == "address":
        tl.store(out_ptr + lanes, tl.load(y_ptr + result))
    elif HOW == "branch":
        if tl.max(result) > 5:
            tl.store(out_ptr, 1)
    else:
        tl.store(out_ptr + lanes, tl.where(y != 0, result, 0) if HOW == "guarded" else result)


@pytest.mark.parametrize("how", ["store", "shift", "address", "branch", "guarded"])
def test_undefined_results(how):
    def launch(first):
        divide[(1,)](torch.tensor([first, 1, 2, 3], device="cuda").int(), zeros(4), how)

    if how == "guarded":
        assert not found(launch, 0)
    else:
        argument = {"branch": None, "address": "y_ptr"}.get(how, "out_ptr")
        assert_finds(found(launch, 0), "undefined", divide, "result =", argument)
    assert not found(launch, 1)


@triton.jit
def product(
    a_ptr, out_ptr, k, TILE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr = "ieee"
):
    rows, total = tl.arange(0, TILE)[:, None], tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        a = tl.load(a_ptr + rows * k + start + tl.arange(0, DEPTH)[None, :])
        b = tl.load(a_ptr + (TILE + rows) * k + start + tl.arange(0, DEPTH)[None, :])
        total = tl.dot(a, b.T, total, input_precision=PRECISION)
    tl.store(out_ptr + rows * TILE + tl.arange(0, TILE)[None, :], total)


def test_configurations_may_add_in_other_orders():
    configs = [triton.Config({"DEPTH": depth}) for depth in (16, 128)]
    kernel = triton.autotune(configs, [])(product)
    assert not found(
        lambda: kernel[(1,)](torch.randn(32, 512).cuda(), zeros(16, 16), 512, 16),
        configs="all",
        target="gfx942",
    )


@triton.jit
def fill(out_ptr, n):
    tl.store(out_ptr + tl.arange(0, 16), 1, tl.arange(0, 16) < n)


def test_too_much_shared_memory_or_too_many_threads():
    with wb.emulate():
        a, out = zeros(128, 512).half(), zeros(64, 64)
    findings = found(lambda: product[(1,)](a, out, 512, 64, 256, num_stages=3), target="sm_86")
    assert (
        "shared memory" in assert_finds(findings, "cannot_launch", product, "@triton.jit").message
    )
    assert not found(lambda: product[(1,)](a, out, 512, 64, 256, num_stages=3), target="sm_90")
    assert (
        "2048 threads"
        in found(lambda: fill[(1,)](out, 16, num_warps=32), target="gfx942")[0].message
    )
    assert "65535" in found(lambda: fill[1, 70_000](out, 16))[0].message

    kernel = triton.autotune([triton.Config({"DEPTH": n}, num_stages=3) for n in (256, 32)], [])(
        product
    )
    with wb.emulate("sm_86") as gpu:
        kernel[(1,)](a, out, 512, 64)
    assert (gpu.findings, kernel.best_config.kwargs) == ([], {"DEPTH": 32})

    fits = wb.inspect(product[(1,)], a, out, 512, 64, 256, num_stages=3).fits().set_index("target")
    assert fits.fits[["sm_86", "sm_90"]].tolist() == [False, True]
    assert len(fits) == 9
    assert "shared memory" in fits.reason["sm_86"]


def experiment(variants, **options):
    return wb.Experiment(
        "checked", cases=[{}], inputs=lambda: torch.randn(32, 64), variants=variants, **options
    ).run(ceilings=False, rounds=3)


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_tf32_shows_in_the_values(target):
    def multiply(a, precision):
        product[(1,)](a, out := a.new_empty(16, 16), 64, 16, 32, precision)
        return out

    variants = {name: lambda a, name=name: multiply(a, name) for name in ("tf32", "ieee")}
    reference = lambda a: a[:16].double() @ a[16:].double().T  # noqa: E731
    frame = experiment(variants, reference=reference, target=target).frame
    assert frame.status.tolist() == ["wrong", "untimed"]
    assert "TF32" in frame.message[0]


@triton.jit
def three_products(a_ptr, out_ptr, turns, WIDTH: tl.constexpr):
    rows, columns, depth = tl.arange(0, 128)[:, None], tl.arange(0, WIDTH), tl.arange(0, 16)
    x = tl.zeros((128, WIDTH), tl.float32)
    y, z = x, x
    for turn in range(turns):
        a, b = tl.load(a_ptr + turn + rows + depth), a_ptr + turn + depth[:, None] + columns
        x, y = tl.dot(a, tl.load(b), x), tl.dot(a, tl.load(b + 1), y)
        z = tl.dot(a, tl.load(b + 2), z)
    tl.store(out_ptr + rows * WIDTH + columns, x * y + z)


def test_too_much_tensor_memory_with_little_shared_memory():
    def launch(width):
        a = zeros(512, dtype=torch.bfloat16)
        three_products[(1,)](a, zeros(128, width), 2, width, num_stages=1, num_warps=8)

    (finding,) = found(launch, 256, target="sm_100")
    assert "tensor memory" in finding.message
    assert not found(launch, 64, target="sm_100")


@triton.jit
def pick(x_ptr, index_ptr, SIZE: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, SIZE))
    tl.store(x_ptr + tl.arange(0, 32), tl.gather(x, tl.load(index_ptr + tl.arange(0, 32)), 0))


def test_too_much_shared_memory_for_64_bit_integers():
    def launch(size):
        x, index = zeros(size, dtype=torch.int64), zeros(32, dtype=torch.int32)
        pick[(1,)](x, index, size, num_warps=32)

    (finding,) = found(launch, 16384, target="sm_86")
    assert "shared memory" in finding.message
    assert not found(launch, 8192, target="sm_86")


@triton.jit
def mark_rows_in_turn(out_ptr, rows, stride, WIDE: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        start = (row.to(tl.int64) if WIDE else row) * stride
        for column in range(0, stride, 16):
            tl.store(out_ptr + start + column + tl.arange(0, 16), 1)


@pytest.mark.parametrize("wide", [False, True])
def test_inspect_sees_a_wrap_late_in_a_persistent_loop(wide):
    x = torch.empty(600_000, 4096, device="meta")
    (code,) = wb.inspect(mark_rows_in_turn[(132,)], x, 600_000, 4096, wide)
    assert any("Overflow" in warning for warning in code.warnings) != wide


@triton.jit
def read_tile(x_ptr, out_ptr, stride, column):
    source = tl.make_tensor_descriptor(x_ptr, [8, 16], [stride, 1], [8, 8])
    cells = tl.arange(0, 8)[:, None] * 9 + tl.arange(0, 8)
    tl.store(out_ptr + cells, source.load([0, column]))


@pytest.mark.parametrize(("base", "stride", "column"), [(1, 20, 4), (0, 21, 4), (0, 20, 2)])
def test_a_descriptor_off_16_bytes(base, stride, column):
    def launch(base, stride, column):
        triton.set_allocator(lambda size, *_: zeros(size, dtype=torch.int8))
        read_tile[(1,)](zeros(200)[base:], zeros(72), stride, column)

    def findings(*args, **options):  # The allocator is a context variable.
        return copy_context().run(found, launch, *args, **options)

    assert_finds(findings(base, stride, column), "undefined", read_tile, "source.load", "x_ptr")
    assert not findings(base, stride, column, target="sm_80")
    assert not findings(4, 20, 4)
