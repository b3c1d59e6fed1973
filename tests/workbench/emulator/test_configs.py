"""The configurations of autotuned kernels."""

import pytest
import torch
import triton
import triton.language as tl

from tests.findings import assert_finds, found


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
