import argparse
import itertools

import numpy as np
import pytest
import torch

from workbench.cli import gemm as command
from workbench.cli import tensilelite
from workbench.cli.main import main
from workbench.formats.elements import E2M1

MX = "--type f4 --mxBlockA 32 --mxBlockB 32"
EVERYTHING = (
    "--M 7 --N 5 --alpha -2.5e-1 --beta 3 --bias true --activation relu --scaleAlphaVec 1 "
    "--useScaleAB Vector --batchCount 3"
)


def run(capsys, flags):
    status = main(["gemm", *flags.split()])
    return status, "".join(capsys.readouterr())


def parsed(flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(flags.split())


def generated(flags):
    return tensilelite.Gemm(command.specification_of(parsed(flags)))


def test_the_defaults_are_the_drivers():
    assert {flag: value for flag, value in vars(parsed("")).items() if value} == {
        **{"M": 128, "N": 128, "K": 128, "alpha": 1, "batchCount": 1, "validate": True},
        **{"type": "f32", "activation": "none", "useScaleAB": "none"},
    }


@pytest.mark.parametrize(
    "flags",
    [
        "",
        *(f"{EVERYTHING} --type {name} --K 33" for name in tensilelite.TYPES),
        *(f"{EVERYTHING} {MX} --transA {a} --transB {b}" for a, b in itertools.product("01", "01")),
        "--typeA f16 --typeB f32 --computeInputB bf16 --transA true --transB True --tryFastPath 1",
        "--computeInputA f4 --computeInputB f4",
        "--typeA f4 --typeB f4 --mxBlockA 32 --mxBlockB 64 --M 9 --tryFastPath on",
        "--type f4 --mxBlockA 64 --mxBlockB 16 --K 64 --N 1 --useScaleAB Scalar",
        f"{MX} --M 1 --K 32 --alpha 0 --beta 1 --bias 1 --factorDim 1",
        f"{EVERYTHING} {MX} --M 0",
        "--K 0",
        "-K 96 --transB -M 21 -N 9 --scaleAlphaVec --tryFastPath " + MX,
        f"-M 133 -N 147 -K 160 {MX} --transA --bias --validate --tryFastPath",
        "-M 131 -N 141 -K 151 --type bf8fnuz --beta 0.5 --useScaleAB Vector --validate",
        "-M 131 -N 141 -K 151 --typeA f8 --typeB f16 --computeInputB f8 --validate",
        "--validate --typeA bf16 --computeInputA bf8 --typeB bf8 -M5 -N 6 --beta -1 --bias",
    ],
)
def test_the_two_paths_agree(capsys, flags):
    status, text = run(capsys, flags)
    assert (status, "PASSED" in text) == (0, True), text
    assert ("bit for bit" in text) == ("--type f4" in flags or "--typeA f4" in flags)


def test_both_spellings_mean_the_same():
    bare = parsed("--transA -M 3 --bias -N 4 -K 5 --validate --alpha -2 --tryFastPath")
    assert bare == parsed("--M 3 --N 4 --K=5 --transA 1 --bias=true --tryFastPath on --alpha -2")
    assert (bare.M, bare.N, bare.K, bare.transA, bare.transB) == (3, 4, 5, True, False)


@pytest.mark.parametrize("kind", [MX, "--type f8 --tryFastPath"])
@pytest.mark.parametrize("alpha", ["1", "0", "-1e300 --activation relu", "1e308"])
def test_an_injected_failure_fails_at_any_size(capsys, kind, alpha):
    flags = f"-M 4 -N 3 {kind} --alpha {alpha}"
    assert run(capsys, flags)[0] == 0
    status, text = run(capsys, f"{flags} --injectValidationFailure")
    assert (status, "FAILED: 1 of 12 " in text) == (1, True), text


@pytest.mark.parametrize(("flag", "name"), [("0", "slow"), ("1", "fast")])
def test_without_validation_only_the_chosen_path_runs(capsys, flag, name):
    status, text = run(capsys, f"{MX} --validate false --tryFastPath {flag}")
    assert (status, text.count(" path"), f"{name} path" in text) == (0, 1, True)
    assert "PASSED" not in text


@pytest.mark.parametrize(("flags", "slip"), [(MX, 2**-23), ("--type f64", 1e-9)])
def test_a_slightly_wrong_fast_path_fails(capsys, monkeypatch, flags, slip):
    right = tensilelite.Gemm.run

    def wrong(self, *, fast):
        output = right(self, fast=fast)
        output[0, 0, 0] *= 1 + slip * fast
        return output

    monkeypatch.setattr(tensilelite.Gemm, "run", wrong)
    status, text = run(capsys, flags)
    assert (status, "FAILED: 1 of 16,384" in text) == (1, True), text


@pytest.mark.parametrize("flags", [MX, "--type f32"])
def test_nan_never_passes(capsys, flags):
    status, text = run(capsys, f"{flags} --alpha nan --activation relu")
    assert (status, "16,384 are NaN" in text) == (1, True)


@pytest.mark.parametrize("factor_dim", [0, 1])
def test_the_epilogue_is_the_drivers(factor_dim):
    gemm = generated(f"{EVERYTHING} {MX} --factorDim {factor_dim}")
    alpha, scale_a, scale_b, vector = (factor.double() for factor in gemm.epilogue.factors)
    c, bias = gemm.epilogue.c.double(), gemm.epilogue.bias.double()

    def varying_axes(tensor):
        return [axis for axis in range(3) if tensor.diff(dim=axis).any()]

    found = [varying_axes(each) for each in (scale_a, scale_b, vector, bias, c)]
    assert found == [[1], [2], [1 + factor_dim], [0, 1 + factor_dim], [0, 1, 2]]
    sums = gemm.a.dequantize(torch.float64) @ gemm.b.dequantize(torch.float64).mT
    assert alpha.unique().tolist() == [-0.25]
    expected = (alpha * scale_a * scale_b * vector * sums + 3 * c + bias).relu().float()
    assert torch.equal(gemm.run(fast=True), expected)


@pytest.mark.parametrize("transposed", [0, 1])
def test_buffers_are_column_major(transposed):
    flags = f"--M 3 --N 5 --K 7 --transA {transposed} --transB {transposed}"
    dense = generated(flags)
    assert dense.a[0].stride() == ((7, 1) if transposed else (1, 3))
    assert dense.b[0].stride() == ((1, 5) if transposed else (7, 1))

    stored = np.random.default_rng(0).integers(0, 256, 11, np.uint8)
    values = [E2M1.values[stored[at // 2] >> 4 * (at % 2) & 15] for at in range(21)]
    expected = [
        [values[k + 7 * i if transposed else i + 3 * k] for k in range(7)] for i in range(3)
    ]
    assert generated(f"{flags} --type f4").a.dequantize()[0].tolist() == expected


def test_operands_are_seeded_and_cover_all_codes_and_eight_scales():
    a = generated(f"{MX} --K 96").a
    assert len((a.data & 15).unique()) == 16
    assert a.scales.unique().tolist() == list(range(127, 135))
    assert torch.equal(a.data, generated(f"{MX} --K 96").a.data)
    assert not torch.equal(a.data, generated(f"{MX} --K 96 --seed 1").a.data)


def test_compute_input_rounds_its_own_side():
    plain, narrowed = generated(""), generated("--computeInputA bf16")
    assert torch.equal(narrowed.a, plain.a.bfloat16().double())
    assert torch.equal(narrowed.b, plain.b)


def test_rounding_to_the_types_that_torch_lacks():
    values = torch.randn(1000) * 2**40
    truncated = (values.view(torch.int32) >> 13 << 13).view(torch.float32)
    assert torch.equal(tensilelite.rounded_to("tf32", values.double()), truncated.double())
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -9], dtype=torch.float64)
    assert tensilelite.rounded_to("f4", ties).tolist() == [0, 1, 1, 2, 2, 4, 4, -6]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("f8", torch.float8_e4m3fn),
        ("bf8", torch.float8_e5m2),
        ("f8fnuz", torch.float8_e4m3fnuz),
        ("bf8fnuz", torch.float8_e5m2fnuz),
    ],
)
def test_fp8_rounds_as_torch_does_and_saturates(name, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).double()  # with all ties
    values, largest = values[values.isfinite()], torch.finfo(dtype).max
    expected = values.clamp(-largest, largest).to(dtype).double()
    assert torch.equal(tensilelite.rounded_to(name, values), expected)
    operand = generated(f"--type {name}").a
    assert torch.equal(operand, operand.to(dtype).double())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--type f4 --mxBlock 32", "use --mxBlockA and --mxBlockB"),
        ("--mxBlock=0", "use --mxBlockA and --mxBlockB"),
        (f"{MX} --mxBlockA -32", "--mxBlockA = -32 is negative"),
        (f"{MX} --mxBlockB 24", "--mxBlockB = 24 is not a power of two"),
        (f"{MX} --K 16", "--K = 16 is below --mxBlockA = 32"),
        (f"{MX} --K 0", "--K = 0 is below"),
        (f"{MX} --K 96 --mxBlockB 64", "--K = 96 is not a multiple of --mxBlockB = 64"),
        ("--type f4 --mxBlockB 32", "one side only"),
        (f"{MX} --type bf16", "for f4 only, not bf16"),
        ("--typeA f4", "FP4 does not mix"),
        ("--computeInputB f4", "FP4 does not mix"),
        ("--batchCount 0", "--batchCount = 0"),
        ("--N -1", "--N = -1"),
        ("--typeA f8 --typeB f4", "FP4 does not mix"),
        (f"{MX} --type f8", "for f4 only, not f8"),
        (
            "-M 16 -N 16 -K 16 --typeA tf32 --typeB f32 --validate",
            "tf32 on both sides or on neither",
        ),
        ("--type tf32 --typeA f16", "tf32 on both sides or on neither"),
        ("--injectValidationFailure --validate 0", "turn --validate on"),
        ("--injectValidationFailure -N 0", "no output to spoil"),
        ("--type i8", "invalid choice"),
        ("--typeCD f8", "unrecognized arguments"),
        ("-M", "expected one argument"),
        ("--transA maybe", "'maybe' is no boolean"),
        ("--factorDim 2", "invalid choice"),
        ("--useScaleAB scalar", "invalid choice"),
        ("--type f4 --M 1 --N 1 --K 16777217", "past the limit"),
        ("--M 10000000 --N 10000000", "GiB"),
    ],
)
def test_refusals(capsys, flags, message):
    status, text = run(capsys, flags)
    assert (status, message in text) == (2, True), text
