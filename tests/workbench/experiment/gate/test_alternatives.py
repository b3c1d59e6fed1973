"""An emulated variant must match the reference in each configuration, and in another order."""

import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling, failure, passes

triton = pytest.importorskip("triton")
from tests.tiles import jit  # noqa: E402


def twice(x):
    return 2 * x.double()


def doubler(*blocks, wrong_at=0):
    """It has no mask, so a block that does not divide the length overruns."""
    kernel = jit(
        "@triton.jit\ndef kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):\n"
        "    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)\n"
        f"    tl.store(out_ptr + i, (2 + 1e-4 * (BLOCK == {wrong_at})) * tl.load(x_ptr + i))\n"
    )
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])(kernel)

    def launch(x):
        tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out := torch.empty_like(x))
        return out

    return launch


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_a_later_configuration_that_overruns_or_is_slightly_off(target):
    x = torch.randn(192)
    passes(doubler(32, 64), twice, x, target=target)
    message = failure(doubler(32, 64, 128), twice, x, target=target)
    assert "BLOCK: 128" in message
    assert "out_of_bounds" in message
    assert "BLOCK: 64" in failure(doubler(32, 64, wrong_at=64), twice, x, target=target)


def test_the_first_alone_is_a_doubt_and_an_enclosing_block_decides():
    x, launch = torch.randn(192), doubler(64, 128)
    with pytest.warns(UserWarning, match="only 1 of 2 autotuned configurations ran"):
        wb.assert_matches(launch, twice, x, configs="first")
    with wb.emulate("sm_90", configs="first"):
        with pytest.warns(UserWarning, match="only 1 of 2"):
            wb.assert_matches(launch, twice, x.cuda())
        assert "BLOCK: 128" in failure(launch, twice, x.cuda(), configs="all")
    with pytest.raises(ValueError, match="configs = 'some'"):
        wb.assert_matches(launch, twice, x, configs="some")


def test_cpu_inputs_move_to_a_target_that_is_given_and_not_to_one_that_is_inherited():
    def on(device):
        return lambda x: 2 * x if x.device.type == device else x

    x = torch.randn(192)
    with pytest.warns(UserWarning, match="launched no Triton kernel on sm_90"):
        wb.assert_matches(on("cuda"), twice, x, target="sm_90")
    assert doubling({"a": on("cuda")}, target="sm_90").run(**QUICK).ok
    with wb.emulate("sm_90"):
        passes(on("cpu"), twice, x)
        passes(doubler(64), twice, x)


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_a_tf32_product_is_told_of_on_either_side(target):
    kernel = jit(
        "@triton.jit\ndef kernel(x_ptr, out_ptr):\n"
        "    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]\n"
        "    tl.store(out_ptr + at, tl.dot(tl.load(x_ptr + at), tl.load(x_ptr + at)))\n"
    )

    def square(x):
        kernel[(1,)](x, out := torch.empty_like(x))
        return out

    x, exact = torch.randn(32, 32), lambda x: x.double() @ x.double()
    assert "TF32's size" in failure(square, exact, x, target=target)
    for sides in ((square, exact), (exact, square)):
        with pytest.warns(UserWarning, match="tf32 in kernel"):
            wb.assert_matches(*sides, x, target=target, rtol=0.01)


def test_the_row_says_how_many_ran():
    row = doubling({"a": doubler(32, 64)}, [192], target="sm_90").run(**QUICK).frame.iloc[0]
    assert (row.status, row.configs_run, row.configs) == ("untimed", 2, 2)
    assert "2 of 2 autotuned configurations" in row.message


def test_a_kernel_that_relies_on_the_order_of_its_programs():
    kernel = jit(
        "@triton.jit\ndef kernel(count_ptr, x_ptr, out_ptr):\n"
        "    ticket = tl.atomic_add(count_ptr, 1)\n"
        "    tl.store(out_ptr + ticket, 2 * tl.load(x_ptr + tl.program_id(0)))\n"
    )

    def by_ticket(x):
        kernel[(len(x),)](x.new_zeros(1, dtype=torch.int32), x, out := torch.empty_like(x))
        return out

    assert "another order" in failure(by_ticket, twice, torch.randn(64), target="sm_90")
