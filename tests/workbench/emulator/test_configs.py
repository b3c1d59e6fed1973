"""The configurations of autotuned kernels."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

import workbench as wb
from tests.findings import assert_finds, found, zeros

pytestmark = pytest.mark.usefixtures("cuda_by_default")


@triton.jit
def bump(x_ptr, out_ptr, n, BLOCK: tl.constexpr, LIMIT: tl.constexpr = 1024):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + index, index < n, other=0)
    tl.store(out_ptr + index, tl.where(tl.arange(0, BLOCK) < LIMIT, x + 1, 0), index < n)


def tuned(**options):
    configs = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})]
    return triton.autotune(configs, ["n"], **options)(bump)[
        lambda meta: (triton.cdiv(100, meta["BLOCK"]),)
    ]


def test_tuning_a_kernel_that_works_in_place():
    x = torch.zeros(100)
    findings = found(lambda: tuned()(x, x, 100))
    assert (
        "restore_value=['out_ptr']"
        in assert_finds(findings, "autotune_in_place", bump, "tl.store", "out_ptr").message
    )
    assert x.eq(1).all()
    assert not found(lambda: tuned(restore_value=["x_ptr"])(x, x, 100))
    assert not found(lambda: tuned()(x, torch.zeros(100), 100))
    assert not found(lambda: tuned()(x, x, 100, LIMIT=0))  # A second run changes nothing.


def test_a_configuration_that_gives_other_values():
    out = torch.zeros(100)

    def launch(limit):
        tuned()(torch.zeros(100), out, 100, LIMIT=limit)

    finding = assert_finds(
        found(launch, 32, configs="all"), "config_mismatch", bump, "tl.store", "out_ptr"
    )
    assert "out_ptr[32] from 1 to 0" in finding.message
    assert out.eq(1).all()
    assert found(launch, 32) == [finding]
    assert not found(launch, 32, configs="first")
    assert not found(launch, 64, configs="all")


@triton.jit
def nudge(x_ptr, step, NORMALIZE: tl.constexpr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 64)).to(tl.float32)
    tl.store(x_ptr + tl.arange(0, 64), x / tl.sum(x) if NORMALIZE else x - step)


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float32, 1e-6)])
def test_tuning_an_update_that_is_as_small_as_a_rounding(dtype, step):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (1, 2)], [])(nudge)

    def launch(normalize):
        kernel[(1,)](torch.linspace(1, 2, 64).to(dtype), step, normalize)

    assert [finding.kind for finding in found(launch, False)] == ["autotune_in_place"]
    assert not found(launch, True)


@triton.jit
def double(x_ptr, out_ptr, BLOCK: tl.constexpr, GROUP: tl.constexpr = 1):
    tl.static_assert(BLOCK != 8)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, 2 * tl.load(x_ptr + index))


def doubling(configs):
    kernel = triton.autotune(configs, [])(double)
    return lambda x: kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, zeros(len(x)))


@pytest.mark.parametrize("programs", [None, 2])
def test_a_later_configuration_overruns(programs):
    launch = doubling([triton.Config({"BLOCK": n}) for n in (8, 64, 512)])
    findings = found(launch, zeros(768), programs=programs)
    assert [x.kind for x in findings] == ["out_of_bounds"] * 2
    assert findings[0].message.startswith("with (BLOCK: 512,")
    assert not found(launch, zeros(768), configs="first")
    assert not found(launch, zeros(1024))


@pytest.mark.parametrize(("configs", "count"), [("first", 1), ("cover", 3), ("all", 24)])
def test_a_cover_has_each_value_of_each_key_that_changes_the_code(configs, count, monkeypatch):
    from workbench.emulator.device import VirtualGpu

    space = [
        triton.Config({"BLOCK": block, "GROUP": group}, num_warps=warps, num_stages=stages)
        for block, group, warps, stages in itertools.product((16, 32, 64), (1, 2), (1, 2), (1, 2))
    ]
    ran, execute = [], VirtualGpu.execute
    monkeypatch.setattr(
        VirtualGpu, "execute", lambda gpu, x, *rest: ran.append(x.config) or execute(gpu, x, *rest)
    )
    launch = doubling(space)
    with wb.emulate(configs=configs) as gpu:
        launch(zeros(64))
        launch(zeros(64))
    assert (gpu.configs_run, len(ran)) == ((count, 24), count + 1)  # The others run only once.
    assert f"{count} of 24 autotuned configurations ran" in repr(gpu)
    assert gpu.launches[["configs_run", "configs"]].values.tolist() == [[count, 24]] * 2
    if configs != "first":
        values = [{x.kwargs["BLOCK"] for x in ran}, {x.kwargs["GROUP"] for x in ran}]
        assert [*values, {x.num_warps for x in ran}] == [{16, 32, 64}, {1, 2}, {1, 2}]


@triton.jit
def fp8_product(a_ptr, b_ptr, out_ptr, ROWS: tl.constexpr, DROPS: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 64)
    depth = tl.arange(0, 128)
    a = tl.load(a_ptr + rows * 128 + depth, depth < 128 - DROPS * (ROWS == 64), other=0.0)
    b = tl.load(b_ptr + columns * 128 + depth[:, None])
    tl.store(out_ptr + rows * 64 + columns, tl.dot(a, b))


@pytest.mark.parametrize("drops", [0, 1])
def test_tiles_that_go_to_different_tensor_cores_are_still_compared(drops):
    kernel = triton.autotune([triton.Config({"ROWS": n}) for n in (16, 64)], [])(fp8_product)
    a, b = (50 * torch.randn(2, 64, 128)).to(torch.float8_e4m3fn)
    findings = found(lambda: kernel[lambda x: (64 // x["ROWS"],)](a, b, zeros(64, 64), DROPS=drops))
    assert [finding.kind for finding in findings] == ["config_mismatch"] * drops


@triton.jit
def announce(x_ptr, BLOCK: tl.constexpr):
    tl.device_print("block", BLOCK)
    tl.store(x_ptr, 1)


def test_trials_print_nothing_and_their_hooks_see_the_gpu(capsys):
    seen = []
    configs = [
        triton.Config({"BLOCK": n}, pre_hook=lambda given: seen.append(given["x_ptr"].is_cuda))
        for n in (1, 2)
    ]
    triton.autotune(configs, [])(announce)[(1,)](zeros(1))
    assert capsys.readouterr().out == "pid (0, 0, 0) idx () block: 1\n"
    assert set(seen) == {True}


@triton.jit
def total(x_ptr, out_ptr, other_ptr, HOW: tl.constexpr, BLOCK: tl.constexpr):
    """Each program adds up a block of 256 elements, or wrongly only the first BLOCK of them."""
    program, index = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + program * 256 + index)
    if HOW == "beside fp8":
        tl.store(other_ptr + program, tl.max(x).to(tl.float8e4nv).to(tl.float32) * 0)
        tl.store(out_ptr + program, tl.sum(x) / BLOCK + 10)
    elif HOW == "beside a fill":
        tl.store(out_ptr + program, tl.where(program > 1, tl.sum(x), -1e9))
    elif HOW == "by address":
        out_ptr = tl.load(other_ptr).to(tl.pointer_type(tl.float32))
        tl.store(out_ptr + program, tl.sum(x))


@pytest.mark.parametrize("how", ["beside fp8", "beside a fill", "by address"])
def test_nothing_else_in_a_kernel_hides_a_mismatch(how):
    kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (256, 128)], [])(total)
    out = zeros(8)
    other = torch.tensor([out.data_ptr()]) if how == "by address" else zeros(8)
    given = zeros(8) if how == "by address" else out
    (finding,) = found(lambda: kernel[(8,)](torch.randn(8, 256), given, other, how))
    assert (finding.kind, finding.severity) == ("config_mismatch", "error")


@triton.jit
def add_all(x_ptr, out_ptr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(out_ptr, tl.sum(x).to(out_ptr.dtype.element_ty))


def add_up(x, out, configs, **options):
    kernel = triton.autotune(configs, [], **options)(add_all)
    return found(lambda: kernel[lambda meta: (len(x) // meta["BLOCK"],)](x, out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_sum_that_differs_is_no_error(dtype):
    x = torch.randn(2**14)
    x = x - x.mean() if dtype == torch.float32 else x.abs() / 128
    configs = [triton.Config({"BLOCK": n}) for n in (64, 1024)]
    assert not add_up(x, zeros(1, dtype=dtype), configs, reset_to_zero=["out_ptr"]).errors


@pytest.mark.parametrize("hooked", [(1, 0), (0, 1), (1, 1)])
def test_one_configurations_hook_does_not_serve_another(hooked):
    configs = [
        triton.Config(
            {"BLOCK": n}, pre_hook=(lambda given: given["out_ptr"].zero_()) if hook else None
        )
        for n, hook in zip((16, 32), hooked, strict=True)
    ]
    out = torch.full((1,), 100.0)
    findings = add_up(torch.ones(64), out, configs, restore_value=["out_ptr"])
    assert [x.kind for x in findings] == ["config_mismatch"] * (not all(hooked))
    assert out.item() == (64 if hooked[0] else 164)
