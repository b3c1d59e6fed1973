"""Whole kernels, against float64 and against Triton's own interpreter."""

import pytest
import torch

import workbench as wb
from tests.tiles import jit
from workbench.benchmarks import emulator as study
from workbench.cli.main import main
from workbench.kernels.gpu import textbook

SIZES = {"add": 300, "softmax": 300, "matmul": 1, "attention": 1}


@pytest.fixture(scope="module")
def interpreter():
    with study.worker(interpreted=True) as worker:
        yield worker


@pytest.mark.parametrize("name", SIZES)
def test_against_tritons_interpreter(interpreter, name):
    operands = study.inputs(name, SIZES[name])
    if name == "matmul":  # The interpreter adds in another order than a card. These sums are exact.
        operands = [x.mul(16).round() / 16 for x in operands]
    theirs = interpreter.submit(study.call, name, operands).result()
    with wb.emulate("gfx950"):  # Its products are IEEE, as the interpreter's are.
        ours = getattr(textbook, name)(*(x.cuda() for x in operands))
    torch.testing.assert_close(ours, theirs)
    assert study.is_right(name, ours, operands)
    assert not study.is_right(name, ours * 1.01, operands)


@pytest.mark.slowest
def test_the_benchmark(capsys):
    assert main(["bench", "emulator", "--quick"]) == 0
    assert "over the interpreter: geometric mean" in capsys.readouterr().out


def test_a_helper_that_is_defined_anew_is_compiled_anew(gpu):
    kernel = jit("@triton.jit\ndef kernel(x_ptr):\n    tl.store(x_ptr, helper())\n")
    x = torch.zeros(1, device="cuda")
    for value in (1, 2):
        kernel.fn.__globals__["helper"] = jit(f"@triton.jit\ndef helper():\n    return {value}\n")
        kernel[(1,)](x)
        assert x.item() == value
